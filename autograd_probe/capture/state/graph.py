"""Walks the graph that a backward is about to run, once, and keeps it as flat lists of numbered nodes."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from autograd_probe.capture.internals.derivatives import derivative_name
from autograd_probe.capture.internals.nodes import ACCUMULATE_GRAD, Node, grad_fn_of, sequence_number
from autograd_probe.capture.internals.tensors import unprofiled
from autograd_probe.capture.state.deep_graphs import break_recursion_in
from autograd_probe.capture.state.op import OP, Op

Result = tuple[int, int | None]  # a node's number, and which of its results
Edge = tuple[Node, int]  # as in `next_functions`
STAND_INS = "autograd_probe.stand_ins"  # in a node's metadata: for each result, the node to go to instead


class Graph:
    """Nodes are numbered breadth first, from the roots. A node's children are those that it hands gradient to.

    A Graph holds the nodes and the leaves, so it may be kept only while the backward runs.
    """

    def __init__(self, roots: Sequence[Node], skips_passing: bool = False) -> None:
        """With `skips_passing`, Functions that only pass their arguments on are left out."""
        self.nodes: list[Node] = list(dict.fromkeys(roots))
        self.index = {node: number for number, node in enumerate(self.nodes)}
        self.roots = [self.index[root] for root in roots]
        self.ops: list[Op | None] = [_op_of(node) for node in self.nodes]  # for each node; None for an accumulator
        self.distinct_ops: list[Op] = [op for op in self.ops if op]  # one with several results may appear again
        self.accumulators: list[int] = []  # the AccumulateGrad nodes
        self.variables: list[Tensor] = []  # the leaf of each accumulator
        self.edges: list[int] = []  # each node's children, then -1
        # These two are set only in a program with compiled graphs.
        self.root_edges: Sequence[Edge] = ()  # that the roots stand for
        self.compiled_uses: object = None  # which results of those graphs are used where
        self._skips_passing = skips_passing
        self._walk(skips_passing)
        break_recursion_in(self.nodes, self.edges, self.accumulators)

    def _walk(self, skips_passing: bool) -> None:
        nodes, index, ops, edges = self.nodes, self.index, self.ops, self.edges  # this loop runs for every node
        distinct_ops = self.distinct_ops
        for number, node in enumerate(nodes):
            op = ops[number]
            if op is None:
                self.accumulators.append(number)
                self.variables.append(node.variable)
                edges.append(-1)
                continue
            first, end = op.first_node, op.end_node
            for child, output_number in node.next_functions:
                if skips_passing:
                    child = behind_passing(child, output_number)
                if child is None:
                    continue
                child_number = index.get(child)
                if child_number is None:
                    child_number = index[child] = len(nodes)
                    nodes.append(child)
                    if type(child) is ACCUMULATE_GRAD:
                        ops.append(None)
                    elif end - first > 1 and first <= sequence_number(child) < end:
                        ops.append(op)  # an operation marks only the nodes of its results, and this one lies inside
                    else:
                        child_op = child.metadata.get(OP) or Op.unseen(child)
                        ops.append(child_op)
                        distinct_ops.append(child_op)
                edges.append(child_number)
            edges.append(-1)

    @functools.cached_property
    def children(self) -> list[tuple[int, ...]]:
        """Each node's children. They are in tuples, which the garbage collector stops tracking."""
        ends = [position for position, child in enumerate(self.edges) if child < 0]
        return [tuple(self.edges[before + 1 : end]) for before, end in itertools.pairwise([-1, *ends])]

    @functools.cached_property
    def order(self) -> list[int]:
        """All nodes, each before its children."""
        parents_to_come = [0] * len(self.nodes)
        for children in self.children:
            for child in children:
                parents_to_come[child] += 1
        order = [number for number, count in enumerate(parents_to_come) if not count]
        for number in order:
            for child in self.children[number]:
                parents_to_come[child] -= 1
                if not parents_to_come[child]:
                    order.append(child)
        return order

    def above(self, targets: Iterable[int]) -> list[bool]:
        """Say for each node whether one of the targets lies strictly below it."""
        wanted = set(targets)
        is_above = [False] * len(self.nodes)
        for number in reversed(self.order):
            is_above[number] = any(is_above[child] or child in wanted for child in self.children[number])
        return is_above

    def below(self, *starts: int, avoiding: Iterable[int] = ()) -> list[int]:
        """Return the starts, and all nodes that they reach without passing those to be avoided."""
        found = list(starts)
        seen = {*starts, *avoiding}
        for number in found:
            fresh = [child for child in dict.fromkeys(self.children[number]) if child not in seen]
            seen.update(fresh)
            found += fresh
        return found

    def path_to(self, target: int) -> list[int]:
        """Return a shortest path from a root to the target."""
        parents: dict[int, int] = {}
        for number, children in enumerate(self.children):
            for child in children:
                parents.setdefault(child, number)
        path = [target]
        while path[-1] in parents and path[-1] not in self.roots:
            path.append(parents[path[-1]])
        return path[::-1]

    def edges_of(self, number: int) -> Sequence[Edge]:
        edges: Sequence[Edge] = self.nodes[number].next_functions
        return edges

    def operands(self, number: int) -> list[int]:
        """Return the nearest nodes below this one that belong to other operations."""
        return [operand for operand, _ in self.results_taken(number)]

    def results_taken(self, number: int) -> list[Result]:
        """Return `operands`, each with which of its results is taken. Behind a skipped Function, that is unknown."""
        op = self.ops[number]
        inner = [number]
        found = []
        for each in inner:
            edges = self.edges_of(each)
            outputs: list[int | None] = [output for child, output in edges if child is not None]
            if self._skips_passing and not all(child is None or child in self.index for child, _ in edges):
                outputs = [None] * len(self.children[each])
            for child, output in zip(self.children[each], outputs, strict=True):
                if op is None or self.ops[child] is not op:
                    found.append((child, output))
                elif child not in inner:
                    inner.append(child)
        return found

    def ops_of(self, numbers: Iterable[int]) -> list[Op]:
        """Return the operations of these nodes, leaving out accumulators."""
        return [op for op in map(self.ops.__getitem__, numbers) if op is not None]

    def serial_of(self, number: int) -> int:
        op = self.ops[number]
        if op is None:
            return 0
        return op.serial

    def name_of(self, number: int) -> str:
        """Return the node's name in the tables of `internals/derivatives.py`, such as Exp for ExpBackward0."""
        return derivative_name(self.nodes[number])


def node_of(value: Tensor | GradientEdge) -> Node:
    """Return the node at which the gradient of an output or an input of the engine arrives, if it has one."""
    if isinstance(value, GradientEdge):
        return value.node
    if not value.requires_grad:
        return None
    try:
        return grad_fn_of(value) or _accumulator_of(value)
    except (AssertionError, AttributeError):  # a view taken under no_grad, or what torch.func.vjp left, has no node
        return None


def _accumulator_of(leaf: Tensor) -> Node:
    """Torch shows a leaf's node only as the child of an operation on it. A sparse or mkldnn tensor has no view."""
    with unprofiled():
        if leaf.layout is torch.strided:
            return get_gradient_edge(leaf).node
        with torch.enable_grad():
            return grad_fn_of(leaf.clone()).next_functions[0][0]


def behind_passing(node: Node, output_number: int) -> Node:
    return edge_behind_passing(node, output_number)[0]


def edge_behind_passing(node: Node, output_number: int) -> Edge:
    """Follow one result of a node back through Functions that only pass their arguments on."""
    while node is not None and type(node) is not ACCUMULATE_GRAD:
        if STAND_INS in node.metadata:  # see `flat_parameters.py`
            return node.metadata[STAND_INS][output_number], 0
        op = node.metadata.get(OP)
        if op is None or not op.passed_on or op.is_compiled:
            break
        edges = node.next_functions
        node, output_number = edges[output_number % len(edges)]
    return node, output_number


def _op_of(node: Node) -> Op | None:
    if type(node) is ACCUMULATE_GRAD:
        return None
    op: Op = node.metadata.get(OP) or Op.unseen(node)
    return op
