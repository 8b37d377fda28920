"""One walk over the graph that a backward is about to run, into flat lists."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from autograd_probe.capture import internals
from autograd_probe.capture.internals import ACCUMULATOR, Node
from autograd_probe.capture.records import OP, Op


class Graph:
    """Nodes are numbered breadth first, the roots before all others. It holds tensors: keep it only for the call."""

    def __init__(self, roots: Sequence[Node]) -> None:
        self.nodes: list[Node] = list(dict.fromkeys(roots))
        self.index = index = {node: number for number, node in enumerate(self.nodes)}
        self.roots = [index[root] for root in roots]
        self.marks: list[dict[str, Any]] = []
        self.ops: list[Op | None] = []
        self.children: list[list[int]] = []
        self.accumulators: list[int] = []
        self.variables: list[Tensor] = []
        self.forms: list[object] = []
        nodes, marks_of, ops, children_of, forms = self.nodes, self.marks, self.ops, self.children, self.forms
        inherited: list[Op | None] = [None] * len(nodes)
        for number, node in enumerate(nodes):
            children: list[int] = []
            children_of.append(children)
            kind = type(node)
            if kind is ACCUMULATOR:
                self.accumulators.append(number)
                self.variables.append(node.variable)
                marks_of.append(_NO_MARKS)
                ops.append(None)
                continue
            marks = node.metadata
            op = marks.get(OP)
            if op is None:
                # An operation marks only its results. Its inner nodes are known by their sequence numbers.
                op = inherited[number]
                if op is not None and op.first <= internals.sequence_number(node) < op.last_node:
                    marks[OP] = op
                else:
                    op = None
                forms.append(kind)
            elif op.stack is None:
                forms.append(kind)
            else:
                forms.append(op.form)
            marks_of.append(marks)
            ops.append(op)
            for child, _ in node.next_functions:
                if child is not None:
                    known = index.get(child)
                    if known is None:
                        known = index[child] = len(nodes)
                        nodes.append(child)
                        inherited.append(op)
                    children.append(known)

    @functools.cached_property
    def order(self) -> list[int]:
        """Each node before its children."""
        waiting = [0] * len(self.nodes)
        for children in self.children:
            for child in children:
                waiting[child] += 1
        order = [number for number, count in enumerate(waiting) if not count]
        for number in order:
            for child in self.children[number]:
                waiting[child] -= 1
                if not waiting[child]:
                    order.append(child)
        return order

    def above(self, targets: Iterable[int]) -> list[bool]:
        """For each node, whether one of the targets lies strictly below it."""
        found, wanted = [False] * len(self.nodes), set(targets)
        for number in reversed(self.order):
            found[number] = any(found[child] or child in wanted for child in self.children[number])
        return found

    def below(self, *starts: int) -> list[int]:
        found, seen = list(starts), set(starts)
        for number in found:
            fresh = [child for child in dict.fromkeys(self.children[number]) if child not in seen]
            seen.update(fresh)
            found += fresh
        return found

    def path_to(self, target: int) -> list[int]:
        """A shortest one, from a root."""
        parents: dict[int, int] = {}
        for number, children in enumerate(self.children):
            for child in children:
                parents.setdefault(child, number)
        path = [target]
        while path[-1] in parents and path[-1] not in self.roots:
            path.append(parents[path[-1]])
        return path[::-1]

    def operands(self, number: int) -> list[int]:
        """The nearest nodes below that belong to other operations."""
        op = self.ops[number]
        inner, found = [number], []
        for each in inner:
            for child in self.children[each]:
                if op is None or self.ops[child] is not op:
                    found.append(child)
                elif child not in inner:
                    inner.append(child)
        return found

    def name_of(self, number: int) -> str:
        """Such as Exp for ExpBackward0."""
        return type(self.nodes[number]).__name__.partition("Backward")[0].rpartition(":")[2]


_NO_MARKS: dict[str, Any] = {}
