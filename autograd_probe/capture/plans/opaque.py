"""Follows terms through the nodes whose inside the graph doesn't show: those of custom Functions.

A reentrant checkpoint is such a Function too, and so is a compiled graph that `expansion.py` could not open. If
different terms use different results of one, the graph leads each of them to all of its inputs, which need not be true.
Such a term is *lost* below that node, unless it also gets there another way.
"""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Collection, Iterator, Sequence

from autograd_probe import events
from autograd_probe.capture.internals import derivatives
from autograd_probe.capture.internals.nodes import Node, function_of, result_count
from autograd_probe.capture.state.graph import Graph
from autograd_probe.capture.state.masks import Key, indices, joined
from autograd_probe.capture.state.op import OP
from autograd_probe.capture.state.plan import Entry, Plan
from autograd_probe.capture.state.provenance import Leaf
from autograd_probe.capture.state.tensors import Tensors

_COMPILED = (
    "a compiled graph has several results, and which of them reaches which parameter could not be read; "
    "run once with TORCHDYNAMO_DISABLE=1 to see inside it"
)
_REENTRANT = (
    "a reentrant checkpoint is one node of the graph, and the terms use different results of it; "
    "pass use_reentrant=False to tell them apart"
)
_NEVER_OPENED = "backward raised before a reentrant checkpoint had shown which parameters it uses"


class OpaqueNodes:
    """Works out, for each node of one graph, the terms that are lost there and why."""

    def __init__(self, graph: Graph, passing: list[int], seeds: list[list[int]], transparent: Collection[int]) -> None:
        """`passing` has the terms that the graph leads to each node. `transparent` nodes are known to lose none."""
        self._graph, self._passing, self._seeds, self._transparent = graph, passing, seeds, transparent
        self.lost = [0] * len(graph.nodes)
        self.reasons: dict[int, str] = {}
        self.lost_below: dict[int, tuple[int, str]] = {}  # for each opaque node, the terms that may not go on, and why
        self.entries: dict[int, dict[int, Entry]] = {}  # for each opaque node, what enters at each of its results

    def follow(self, at_roots: Sequence[Entry] = ()) -> None:
        """In a nested backward, `at_roots` has what the outer one hands to each root."""
        graph = self._graph
        users = _users_of_results(graph)
        if not users and not any(entry.reason for entry in at_roots):
            return
        followed = [0] * len(graph.nodes)
        for root, entry in zip(graph.roots, at_roots, strict=False):
            followed[root] |= entry.followed
            if entry.reason:
                self.reasons[root] = entry.reason
        if not at_roots:
            for bit, numbers in enumerate(self._seeds):
                for number in numbers:
                    followed[number] |= 1 << bit
        leaving = list(followed)  # the terms that surely go on from each node to its children
        for number in graph.order:
            self.lost[number] = self._passing[number] & ~followed[number]
            leaving[number] = followed[number]
            if number in users:
                leaving[number] &= self._through(number, users[number], leaving)
                self.lost_below[number] = self._passing[number] & ~leaving[number], self.reasons.get(number, "")
            for child in graph.children[number]:
                followed[child] = joined(followed[child], leaving[number])
                if number in self.reasons:
                    self.reasons.setdefault(child, self.reasons[number])

    def may_get_only_zeros(self, number: int) -> bool:
        """A compiled backward gives zeros for a result that nothing uses, so not even the whole loss need get there."""
        return self.reasons.get(number) == _COMPILED

    def _through(self, number: int, users: dict[int, list[int]], leaving: list[int]) -> int:
        """Return the terms that an opaque node can't lose: those that use all the results that any term uses."""
        reason = _reason(self._graph, number)
        entries = {}
        for result, parents in users.items():
            passing = functools.reduce(operator.or_, (self._passing[parent] for parent in parents), 0)
            followed = functools.reduce(operator.or_, (leaving[parent] for parent in parents), 0)
            entries[result] = Entry(passing, followed, self.reasons.get(number, reason))
        by_users = functools.reduce(operator.or_, (entry.passing for entry in entries.values()))
        begins_here = self._passing[number] & ~by_users  # such a term is one of the results, and may be any of them
        if not begins_here:
            self.entries[number] = entries
        if reason == _COMPILED and result_count(self._graph.nodes[number]) > 1:
            self.reasons[number] = reason
            return 0
        if len(entries) == 1 or self._passing[number].bit_count() == 1 or self._loses_nothing(number):
            return self._passing[number]
        self.reasons[number] = reason
        return functools.reduce(operator.and_, (entry.followed for entry in entries.values()))

    def _loses_nothing(self, number: int) -> bool:
        """A plain Function with one input makes all its results from that. A checkpoint has parameters besides."""
        if number in self._transparent:
            return True
        is_checkpoint = self._graph.name_of(number) == derivatives.REENTRANT_CHECKPOINT
        return len(self._graph.children[number]) == 1 and not is_checkpoint


def _reason(graph: Graph, number: int) -> str:
    name = graph.name_of(number)
    if name == derivatives.COMPILED_REGION:
        return _COMPILED
    if name == derivatives.REENTRANT_CHECKPOINT:
        return _REENTRANT
    function = function_of(type(graph.nodes[number]))
    return (
        f"{getattr(function, '__name__', 'a Function')} is one node of the graph, and the terms use different results "
        "of it; measure=True shows the gradient of each"
    )


def _users_of_results(graph: Graph) -> dict[int, dict[int, list[int]]]:
    """For each node of a custom Function, return the nodes that use each of its results."""
    users: dict[int, dict[int, list[int]]] = {}
    opaque_types = {kind for kind in set(map(type, graph.nodes)) if function_of(kind) is not None}
    if not opaque_types:
        return users
    for position, root in enumerate(graph.roots):  # no node uses a loss, and the graph doesn't say which result it is
        if type(graph.nodes[root]) in opaque_types:
            users.setdefault(root, {})[-1 - position] = []
    for number in range(len(graph.nodes)):
        for child, result in _edges(number, graph):
            if type(child) in opaque_types:
                users.setdefault(graph.index[child], {}).setdefault(result, []).append(number)
    return users


def _edges(number: int, graph: Graph) -> Iterator[tuple[Node, int]]:
    """Yield the node's children, each with the number of the result. The graph leaves out Functions that pass on."""
    for child, result in graph.edges_of(number):
        while child is not None and child not in graph.index and OP in child.metadata:
            child, result = child.next_functions[result]
        if child in graph.index:
            yield child, result


def entries_at_roots(outer: Plan, node: int | None, results: Sequence[int | None]) -> list[Entry]:
    """Return what the outer backward hands to each root of one that runs inside its `node`.

    `results` says, where that is known, which of the node's results each root stands for.
    """
    if node is None:
        every_term = (1 << len(outer.finest)) - 1
        return [Entry(every_term, every_term, "")] * len(results)
    entries = outer.entries.get(node)
    if entries and None not in results:
        return [entries.get(result, Entry(0, 0, "")) for result in results if result is not None]
    lost, reason = outer.lost_below.get(node, (0, ""))
    return [Entry(outer.masks[node], outer.masks[node] & ~lost, reason)] * len(results)


def note_if_transparent(outer: Plan, node: int, graph: Graph, leaves: Sequence[Leaf]) -> None:
    """Learn from a checkpoint's own graph whether each result depends on each input, so that no term need be lost."""
    if node not in outer.lost_below or node in outer.transparent:
        return
    inputs = [number for number, leaf in zip(graph.accumulators, leaves, strict=True) if not leaf.is_parameter]
    if inputs and _all_roots_reach(graph, inputs):
        outer.transparent.add(node)
        lost, _ = outer.lost_below[node]
        outer.is_outdated |= bool(lost)


def _all_roots_reach(graph: Graph, inputs: Sequence[int]) -> bool:
    roots_above = [0] * len(graph.nodes)
    for position, root in enumerate(graph.roots):
        roots_above[root] |= 1 << position
    for number in graph.order:
        for child in graph.children[number]:
            roots_above[child] |= roots_above[number]
    return all(roots_above[number].bit_count() == len(graph.roots) for number in inputs)


def shares_in_checkpoints(graph: Graph, plan: Plan, tensors: Tensors) -> list[events.Share]:
    """Return what is to be said of the parameters that fed reentrant checkpoints, if backward never opens these."""
    fed: dict[Key, int] = collections.defaultdict(int)
    for number in plan.executed:
        op = graph.ops[number]
        if op and op.registry is tensors.token and graph.name_of(number) == derivatives.REENTRANT_CHECKPOINT:
            behind_cuts = functools.reduce(operator.or_, (cut.leaf_mask for cut in op.cuts), 0)
            fed[Key(plan.masks[number])] |= op.leaf_mask & ~behind_cuts
    return [
        events.Share("unknown", plan.terms_in(terms), tensors.parameters_in(leaves), reason=_NEVER_OPENED)
        for terms, leaves in fed.items()
    ]


def sum_above(terms: Sequence[events.Term], mask: int) -> list[events.Term]:
    """Return the innermost sum that has all the terms of the mask, in a list that is empty if there is none."""
    lineages = [_lineage(terms[bit]) for bit in indices(mask)]
    if not lineages:
        return []
    shared = set(lineages[0]).intersection(*lineages)
    return [term for term in lineages[0] if term in shared][:1]


def _lineage(term: events.Term) -> list[events.Term]:
    lineage = [term]
    while lineage[-1].parent is not None:
        lineage.append(lineage[-1].parent)
    return lineage
