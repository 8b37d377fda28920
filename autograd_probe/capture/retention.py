"""Graphs that outlive their iteration, and what holds them."""

from __future__ import annotations

import collections
import weakref

from torch import Tensor

from autograd_probe import events
from autograd_probe.capture import internals, sites, variables
from autograd_probe.capture.graph import Graph
from autograd_probe.capture.guard import Part
from autograd_probe.capture.records import OP, Op
from autograd_probe.source.dataflow import fillings
from autograd_probe.source.lines import Line, Origin, Stack

ENOUGH = 3  # earlier iterations
ENOUGH_UNPROVEN = 24  # where no holder is found, since a garbage collection may yet free them
LONGEST_SEARCH = 20_000


class Retention(Part):
    def setup(self) -> None:
        # For each iteration, an operation from the bottom of each graph that a backward has freed
        self._earlier: collections.deque[list[weakref.ref[Op]]] = collections.deque(maxlen=2 * ENOUGH_UNPROVEN)
        self._current: list[weakref.ref[Op]] = []
        self._threshold = ENOUGH

    def note_backward(self, graph: Graph) -> None:
        op = next((op for op in reversed(graph.distinct) if op.stack is not None), None)
        if op is not None and len(self._current) < 8:
            self._current.append(weakref.ref(op))

    def end_iteration(self) -> None:
        if not self._current:
            return
        alive = [refs for refs in self._earlier if any(ref() for ref in refs)]
        self._earlier.clear()
        self._earlier.extend([*alive, self._current])
        self._current = []
        if len(alive) >= self._threshold:
            self._investigate([[op for ref in refs if (op := ref())] for refs in alive])

    def _investigate(self, iterations: list[list[Op]]) -> None:
        number = {id(op): index for index, ops in enumerate(iterations) for op in ops}
        holders: dict[str, tuple[variables.Variable, set[int], Op | None]] = {}
        budget = [LONGEST_SEARCH]
        found = variables.search(Origin.USER)
        for variable in reversed([v for v in found if issubclass(type(v.value), Tensor)]):
            if variable.value.requires_grad and variable.value.grad_fn is not None:
                container = variable.name.partition("[")[0]
                entry = holders.setdefault(container, (variable, set(), variable.value.grad_fn.metadata.get(OP)))
                entry[1].update(_reached(variable.value.grad_fn, number, budget))
        best = max(holders.items(), key=lambda item: len(item[1][1]), default=None)
        if best is not None and len(best[1][1]) >= ENOUGH:
            name, (variable, held, op) = best
            made = (op and op.stack) or iterations[0][0].stack
            sums = "[" not in variable.name
            line = made and made.user if sums else _storing_line(name, variable.line, made)
            self._report(len(held), made, line, name, sums)
        elif len(iterations) >= ENOUGH_UNPROVEN:
            self._report(len(iterations), iterations[0][0].stack, None, "", False)
        else:
            self._threshold = min(len(iterations) + 1 if len(iterations) < 6 else 2 * len(iterations), ENOUGH_UNPROVEN)

    def _report(self, count: int, created: Stack | None, line: Line | None, name: str, sums: bool) -> None:
        assert created is not None
        self._threshold = 2**62
        self.recorder.emit(events.GraphsRetained(count, created, line, name, sums))


def _reached(top: internals.Node, number: dict[int, int], budget: list[int]) -> set[int]:
    nodes, seen, found = [top], {top}, set()
    for node in nodes:
        budget[0] -= 1
        if budget[0] < 0 and len(nodes) > 64:
            break
        if (op := node.metadata.get(OP)) is not None and id(op) in number:
            found.add(number[id(op)])
        fresh = [child for child, _ in node.next_functions if child is not None and child not in seen]
        seen.update(fresh)
        nodes += fresh
    return found


def _storing_line(name: str, frame_line: Line, made: Stack | None) -> Line | None:
    """The one statement that puts a tensor in the container, in the files that have a part in this."""
    lines = [frame_line, *(made.levels if made else ()), *map(sites.line_of, variables.frames((Origin.USER,)))]
    files = {line.file: line for line in lines if line.origin is Origin.USER}
    found = [store for line in files.values() for store in fillings(line, name.rpartition(".")[2])]
    return found[0] if len(found) == 1 else None
