"""One walk over the graph that a backward is about to run, into flat lists."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Sequence

from torch import Tensor

from autograd_probe.capture.backward.fuses import add_fuses
from autograd_probe.capture.internals import ACCUMULATOR, Node, sequence_number
from autograd_probe.capture.records import OP, Op


class Graph:
    """Nodes are numbered breadth first, the roots before all others. It holds tensors: keep it only for the call."""

    def __init__(self, roots: Sequence[Node], skips: bool = False) -> None:
        """`skips` says that it may hold Functions that only pass their arguments on."""
        self.nodes: list[Node] = list(dict.fromkeys(roots))
        self.index = index = {node: number for number, node in enumerate(self.nodes)}
        self.roots = [index[root] for root in roots]
        self.ops: list[Op | None] = [_op_of(node) for node in self.nodes]  # None for an accumulator
        self.accumulators: list[int] = []
        self.variables: list[Tensor] = []
        self.distinct: list[Op] = [op for op in self.ops if op]  # but for one that has several results
        self.edges: list[int] = []  # each node's children, then -1
        nodes, ops, edges, distinct = self.nodes, self.ops, self.edges, self.distinct
        for number, node in enumerate(nodes):
            op = ops[number]
            if op is None:
                self.accumulators.append(number)
                self.variables.append(node.variable)
            else:
                first, last = op.first, op.last_node
                for child, slot in node.next_functions:
                    if skips:
                        child = behind_passing(child, slot)
                    if child is None:
                        continue
                    known = index.get(child)
                    if known is None:
                        known = index[child] = len(nodes)
                        nodes.append(child)
                        if type(child) is ACCUMULATOR:
                            ops.append(None)
                        elif last - first > 1 and first <= sequence_number(child) < last:
                            ops.append(op)  # an operation marks only its results, and these lie inside it
                        else:
                            found = child.metadata.get(OP) or _unseen(child)
                            ops.append(found)
                            distinct.append(found)
                    edges.append(known)
            edges.append(-1)
        add_fuses(nodes, edges, self.accumulators)

    @functools.cached_property
    def children(self) -> list[tuple[int, ...]]:
        """In tuples, which the garbage collector stops tracking."""
        ends = [position for position, child in enumerate(self.edges) if child < 0]
        return [tuple(self.edges[before + 1 : end]) for before, end in itertools.pairwise([-1, *ends])]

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

    def below(self, *starts: int, avoiding: Iterable[int] = ()) -> list[int]:
        found, seen = list(starts), {*starts, *avoiding}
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

    def uses_several_results(self, name: str) -> bool:
        """Of any one node of that name."""
        alike = {node for number, node in enumerate(self.nodes) if self.name_of(number) == name}
        edges = {edge for node in self.nodes for edge in node.next_functions if edge[0] in alike} if alike else ()
        return len(edges) > len(alike)

    def serial_of(self, number: int) -> int:
        op = self.ops[number]
        return op.serial if op else 0

    def name_of(self, number: int) -> str:
        """Such as Exp for ExpBackward0."""
        return _short_name(type(self.nodes[number]).__name__)


@functools.lru_cache(maxsize=2048)
def _short_name(name: str) -> str:
    return name.partition("Backward")[0].rpartition(":")[2]


def behind_passing(node: Node, slot: int) -> Node:
    while node is not None and type(node) is not ACCUMULATOR and (op := node.metadata.get(OP)) and op.passed:
        node, slot = node.next_functions[slot]
    return node


def _op_of(node: Node) -> Op | None:
    return None if type(node) is ACCUMULATOR else node.metadata.get(OP) or _unseen(node)


def _unseen(node: Node) -> Op:
    """A record without a line, to bear the marks of backwards."""
    op = node.metadata[OP] = Op()
    op.form = (type(node),)
    return op
