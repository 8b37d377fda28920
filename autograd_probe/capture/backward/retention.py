"""Graphs that outlive their iteration, and what holds them."""

from __future__ import annotations

import operator
import sys
import weakref

from torch import Tensor

from autograd_probe import events
from autograd_probe.capture import internals, sites
from autograd_probe.capture.guard import Part
from autograd_probe.capture.naming import variables
from autograd_probe.capture.records import OP, Op
from autograd_probe.source.dataflow import fillings
from autograd_probe.source.lines import Line, Origin, Stack

ENOUGH = 3  # earlier iterations
ENOUGH_UNPROVEN = 24  # where no holder is found, since a garbage collection may yet free them
MOST_STARTS = 1000
LONGEST_SEARCH = 20_000
_LONG_SEARCH = events.Limit(f"the search for what holds old graphs stopped after {LONGEST_SEARCH:,} nodes")


class Retention(Part):
    def setup(self) -> None:
        self._current: list[weakref.ref[Op]] = []  # this iteration's operations that take a parameter
        # For each earlier iteration, a few of those that are still alive
        self._earlier: list[list[weakref.ref[Op]]] = []
        self._threshold = ENOUGH
        self._suspects: list[weakref.ref[Op]] = []  # reported, unless a backward turns out to need them

    def note_start(self, op: Op) -> None:
        if len(self._current) < MOST_STARTS:
            self._current.append(weakref.ref(op))

    def note_backward(self) -> None:
        if any(op and op.freed for op in map(operator.call, self._suspects)):
            self._suspects = []
            self.recorder.emit(events.GraphsUsed())

    def end_iteration(self) -> None:
        self._earlier = [alive for refs in self._earlier[-2 * ENOUGH_UNPROVEN :] if (alive := [r for r in refs if r()])]
        if len(self._earlier) >= self._threshold:
            self._investigate([[op for ref in refs if (op := ref())] for refs in self._earlier])
        self._earlier.append(self._current)
        self._current = []

    def _investigate(self, iterations: list[list[Op]]) -> None:
        number = {id(op): index for index, ops in enumerate(iterations) for op in ops}
        holders: dict[str, tuple[variables.Variable, dict[int, Op]]] = {}
        budget = [LONGEST_SEARCH]
        for variable in reversed(variables.search(Origin.USER)):
            tensor = variable.value
            if issubclass(type(tensor), Tensor) and tensor.requires_grad and (node := internals.made_by(tensor)):
                held = holders.setdefault(variable.name.partition("[")[0], (variable, {}))[1]
                held.update(_reached(node, number, budget))
        name = max(holders, key=lambda name: len(holders[name][1]), default="")
        if name and len(holders[name][1]) >= ENOUGH:
            variable, held = holders[name]
            made = self.tensors.op_of(internals.made_by(variable.value)).stack or next(iter(held.values())).stack
            line = _storing_line(name, variable.line, made) if "[" in variable.name else (made.user if made else None)
            self._report(list(held.values()), made, line, name)
        elif len(iterations) >= ENOUGH_UNPROVEN:
            if budget[0] < 0:
                self.recorder.emit(_LONG_SEARCH)
            self._report([ops[0] for ops in iterations], iterations[0][-1].stack, None, "")
        else:
            count = len(iterations)
            self._threshold = min(count + 1 if count < 6 else 2 * count, ENOUGH_UNPROVEN)

    def _report(self, ops: list[Op], created: Stack | None, line: Line | None, name: str) -> None:
        assert created is not None
        self._threshold = sys.maxsize
        self._suspects = [weakref.ref(op) for op in ops if not op.freed]
        self.recorder.emit(
            events.GraphsRetained(len(ops), created, line, name, len(ops) - len(self._suspects) >= ENOUGH)
        )


def _reached(top: internals.Node, number: dict[int, int], budget: list[int]) -> dict[int, Op]:
    """For each iteration that the node's graph reaches into, one of its operations."""
    nodes, seen, found = [top], {top}, {}
    for node in nodes:
        budget[0] -= 1
        if budget[0] < 0 and len(nodes) > 64:
            break
        if (op := node.metadata.get(OP)) is not None and id(op) in number:
            found[number[id(op)]] = op
        fresh = [child for child, _ in node.next_functions if child is not None and child not in seen]
        seen.update(fresh)
        nodes += fresh
    return found


def _storing_line(name: str, frame_line: Line | None, made: Stack | None) -> Line | None:
    """The one statement that puts a tensor in the container, in the files that have a part in this."""
    lines = [frame_line, *(made.levels if made else ()), *map(sites.line_of, variables.frames((Origin.USER,)))]
    files = {line.file: line for line in lines if line and line.origin is Origin.USER}
    found = [store for line in files.values() for store in fillings(line, name.rpartition(".")[2])]
    return found[0] if len(found) == 1 else None
