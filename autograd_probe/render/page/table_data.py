"""Gathers what the script needs to unfold rows, to filter them, and to give a further loss its column."""

from collections import defaultdict

from autograd_probe.render.cells import MARKS, Cell, Routing, routings
from autograd_probe.render.measures import norms_of
from autograd_probe.render.page.choices import Choices
from autograd_probe.render.page.markup import packed
from autograd_probe.render.strings import clean
from autograd_probe.render.table import Table
from autograd_probe.render.tree import Branch, walk
from autograd_probe.report_data import REACHING_STATES, STATES, Report

_PASSED_STATES = REACHING_STATES | {"through", "unknown"}  # gradient gets to the module, or may


def cell_parts(cell: Cell, optimizers: tuple[str, ...]) -> tuple[str, str, str]:
    """Return a cell's class, its mark and its words."""
    if cell.state not in MARKS:
        return "none", "", clean(cell.text(optimizers))
    return cell.state, MARKS[cell.state], clean(cell.text(optimizers))


class TableData:
    def __init__(self, report: Report, table: Table, choices: Choices) -> None:
        self._report = report
        self._table = table
        self._columns = [choice.column for choice in choices.all]
        self._saved = _saved_with_submodules(report)
        self.saved_in_all = sum(max(module.saved_bytes, 0) for module in report.modules)
        self._positions = {module.name: position for position, module in enumerate(report.modules)}
        # The tree leaves out modules without parameters, but an activation or an attention may save the most.
        in_tree = {branch.name for branch in walk(table.tree) if not branch.parameter}
        self._bare_savers: dict[str, list[Branch]] = defaultdict(list)  # by their parent's name
        for module in report.modules:
            if self._saved[module.name] and module.name not in in_tree:
                in_tree.add(module.name)
                self._bare_savers[module.parent].append(Branch(module.name, module.type))

    def saved_in(self, branches: list[Branch]) -> int:
        return sum(self._saved.get(branch.name, 0) for branch in branches if not branch.parameter)

    def for_script(self) -> dict[str, object]:
        """Return the data that branches.js describes at its top."""
        routing_of = routings(self._report, self._columns)
        numbers: dict[Routing, int] = {}
        indices: dict[Branch, int] = {}
        entries: list[list[object]] = []
        parameters = []
        pending = [(branch, -1, "") for branch in reversed(self._table.tree)]
        while pending:
            branch, parent_index, parent_name = pending.pop()
            indices[branch] = len(entries)
            name = branch.name
            if parent_name and name.startswith(parent_name + "."):
                name = name.removeprefix(parent_name)
            entry: list[object] = [parent_index, clean(name)]
            if branch.parameter:
                parameters.append(branch.name)
                entry += [branch.parameter.shape, numbers.setdefault(routing_of[branch.name], len(numbers))]
            else:
                pending += [(child, len(entries), branch.name) for child in reversed(self._children(branch))]
                entry.append(clean(branch.type))
                if self._saved.get(branch.name):
                    entry.append(self._saved[branch.name])
            entries.append(entry)

        cells: dict[tuple[str, str, str], int] = {}
        lines = []
        for routing in numbers:
            line = [cells.setdefault(cell_parts(cell, routing.optimizers), len(cells)) for cell in routing.cells]
            lines.append([clean(", ".join(routing.optimizers)), *line])
        return {
            "branches": entries,
            "rows": [[indices[branch] for branch in row.branches] for row in self._table.rows],
            "routings": lines,
            "cells": list(cells),
            "states": STATES,
            "passed": sorted(_PASSED_STATES),
            "saved": self.saved_in_all,
            **self._norms(parameters),
        }

    def _children(self, module: Branch) -> list[Branch]:
        savers = self._bare_savers.pop(module.name, [])
        if not savers:
            return module.children
        last = len(self._positions)  # parameters follow the modules
        return sorted([*module.children, *savers], key=lambda child: self._positions.get(child.name, last))

    def _norms(self, parameters: list[str]) -> dict[str, object]:
        """A member of a family is a choice too, and its norms are written only once."""
        norms: list[str] = []
        index_of: dict[str, int] = {}
        for loss in {loss.name: loss for column in self._columns for loss in column.losses}.values():
            by_parameter = norms_of(loss)
            if by_parameter:
                index_of[loss.name] = len(norms)
                norms.append(packed(map(by_parameter.get, parameters)).rstrip(","))
        members = [[index_of[loss.name] for loss in each.losses if loss.name in index_of] for each in self._columns]
        return {"norms": norms, "members": members}


def _saved_with_submodules(report: Report) -> dict[str, int]:
    sizes = {module.name: max(module.saved_bytes, 0) for module in report.modules}
    for module in reversed(report.modules):  # children before their parents
        if module.parent in sizes and module.parent != module.name:
            sizes[module.parent] += sizes[module.name]
    return sizes
