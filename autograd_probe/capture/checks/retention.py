"""Looks for graphs that outlive their iteration, and for the variable that holds them.

An Op dies with its graph, so weak references to a few of each iteration's show which graphs are still alive.
"""

from __future__ import annotations

import sys
import weakref

from torch import Tensor

from autograd_probe import events
from autograd_probe.capture.checks.check import Check
from autograd_probe.capture.internals.nodes import Node, safe_grad_fn_of
from autograd_probe.capture.naming import frames, variables
from autograd_probe.capture.naming.holdings import structure_of
from autograd_probe.capture.naming.variables import Variable
from autograd_probe.capture.state import sites
from autograd_probe.capture.state.op import OP, Op
from autograd_probe.capture.state.running import RunningBackward
from autograd_probe.source.lines import Line, Origin, Stack
from autograd_probe.source.stores import fillings
from autograd_probe.source.structures import Structure

ENOUGH = 3  # earlier iterations
ENOUGH_UNPROVEN = 24  # where no holder is found, since a garbage collection may yet free them
LONGEST_SEARCH = 20_000  # nodes, for all variables together
SHORT_SEARCH = 64  # nodes, which each variable gets in any case
_LONG_SEARCH = events.Limit(f"the search for what holds old graphs stopped after {LONGEST_SEARCH:,} nodes")


class Retention(Check):
    def setup(self) -> None:
        self._earlier: list[list[weakref.ref[Op]]] = []  # for each earlier iteration, its graph starts that live
        self._threshold = ENOUGH  # so many live iterations set off the next search
        self._reported: list[weakref.ref[Op]] = []  # unless a backward turns out to need them

    def after_backward(self, backward: RunningBackward) -> None:
        if any(op.backwards.freed for op in _alive(self._reported)):
            self._reported = []
            self.context.emit(events.GraphsUsed())

    def end_iteration(self) -> None:
        still_alive = [[ref for ref in refs if ref()] for refs in self._earlier[-2 * ENOUGH_UNPROVEN :]]
        self._earlier = [refs for refs in still_alive if refs]
        if len(self._earlier) >= self._threshold:
            self._investigate([_alive(refs) for refs in self._earlier])
        self._earlier.append(self.context.graph_starts)
        self.context.earlier_graph_starts = self._earlier
        self.context.graph_starts = []

    def _investigate(self, iterations: list[list[Op]]) -> None:
        search = _HolderSearch(iterations)
        name = max(search.held, key=lambda name: len(search.held[name]), default="")
        count = len(iterations)
        if name and len(search.held[name]) >= ENOUGH:
            self._report_holder(name, search)
        elif count >= ENOUGH_UNPROVEN:
            if search.budget < 0:
                self.context.emit(_LONG_SEARCH)
            self._report([ops[0] for ops in iterations], iterations[0][-1].stack, None, "")
        elif count < 2 * ENOUGH:
            self._threshold = count + 1
        else:
            self._threshold = min(2 * count, ENOUGH_UNPROVEN)

    def _report_holder(self, name: str, search: _HolderSearch) -> None:
        variable, held = search.variables[name], list(search.held[name].values())
        created = self.tensors.op_of(safe_grad_fn_of(variable.value)).stack or held[0].stack
        line = created.user if created else None
        is_container = variable.name != name
        if is_container:
            line = storing_line(name, variable.line, created)
        self._report(held, created, line, name, structure_of(search.values.get(name)))

    def _report(
        self, ops: list[Op], created: Stack | None, line: Line | None, name: str, structure: Structure | None = None
    ) -> None:
        assert created is not None
        self._threshold = sys.maxsize
        self._reported = [weakref.ref(op) for op in ops if not op.backwards.freed]
        freed_count = len(ops) - len(self._reported)
        self.context.emit(events.GraphsRetained(len(ops), created, line, name, freed_count >= ENOUGH, structure))


class _HolderSearch:
    """Walks down from each of the user's tensors, to see into how many of the old iterations its graph reaches."""

    def __init__(self, iterations: list[list[Op]]) -> None:
        self.budget = LONGEST_SEARCH
        self.variables: dict[str, Variable] = {}  # by the name of the variable, or of the container that has it
        self.held: dict[str, dict[int, Op]] = {}  # for each such name and each iteration, one of its operations
        self._iteration_of = {id(op): index for index, ops in enumerate(iterations) for op in ops}
        found = variables.search(Origin.USER)
        self.values = {variable.name: variable.value for variable in reversed(found)}
        for variable in reversed(found):
            tensor = variable.value
            if not issubclass(type(tensor), Tensor) or not tensor.requires_grad:
                continue
            node = safe_grad_fn_of(tensor)
            if node is not None:
                name = variable.name.partition("[")[0]
                self.variables.setdefault(name, variable)
                self._walk(node, self.held.setdefault(name, {}))

    def _walk(self, top: Node, held: dict[int, Op]) -> None:
        nodes = [top]
        seen = {top}
        for node in nodes:
            self.budget -= 1
            if self.budget < 0 and len(nodes) > SHORT_SEARCH:
                return
            op = node.metadata.get(OP)
            if id(op) in self._iteration_of:
                held[self._iteration_of[id(op)]] = op
            fresh = [child for child, _ in node.next_functions if child is not None and child not in seen]
            seen.update(fresh)
            nodes += fresh


def _alive(refs: list[weakref.ref[Op]]) -> list[Op]:
    ops = [ref() for ref in refs]
    return [op for op in ops if op is not None]


def storing_line(container: str, frame_line: Line | None, created: Stack | None) -> Line | None:
    """Return the one statement that puts a tensor in the container, in the files that have a part in this."""
    lines = [frame_line]
    if created is not None:
        lines += created.levels
    lines += map(sites.line_of, frames.running((Origin.USER,)))
    by_file = {line.file: line for line in lines if line and line.origin is Origin.USER}
    found = [store for line in by_file.values() for store in fillings(line, container.rpartition(".")[2])]
    if len(found) != 1:
        return None
    return found[0]
