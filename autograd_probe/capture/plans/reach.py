"""Follows the terms of a loss through its graph: where each begins, and which nodes its gradient passes.

Nodes are given by their numbers in the `Graph`. A set of terms is a mask, with one bit for each finest term.
"""

from __future__ import annotations

import collections
import functools
import operator

from autograd_probe.capture.internals import derivatives, slices
from autograd_probe.capture.internals.functions import Role
from autograd_probe.capture.plans.splitting import Summand
from autograd_probe.capture.plans.term_tree import Finest
from autograd_probe.capture.state.graph import Graph
from autograd_probe.capture.state.masks import indices, joined


def seeds_of(finest: Finest) -> list[int]:
    """Return the nodes at which a term's gradient begins: those of its summands, and of their learned weights."""
    seeds: list[int] = []
    for summand in finest.summands:
        if not summand.dead:
            seeds += summand.value_nodes()
            seeds += summand.weight_nodes()
    return seeds


def spread(graph: Graph, seeds: list[list[int]]) -> tuple[list[int], list[int]]:
    """Return two masks for each node: the terms that pass it, and those among them whose gradient may be zero there.

    The graph of `torch.stack([a, b])[0]` leads to both `a` and `b`, though one of them gets only zeros. A term is in
    doubt at a node if all its ways there pass such a slice. There is no doubt if the term's slices together cover the
    stack, nor at a leaf to which every part of the stack leads.
    """
    slicings = {
        (number, child)
        for number, children in enumerate(graph.children)
        for child in children
        if _slices_stack(graph, number, child)
    }
    coverage = _Coverage(graph, slicings)
    passing = [0] * len(graph.nodes)
    certain = [0] * len(graph.nodes)
    for bit, numbers in enumerate(seeds):
        for number in numbers:
            certain[number] = passing[number] = passing[number] | 1 << bit
            coverage.note_use(number, 1 << bit)
    for number in graph.order:
        if number in coverage.stacks:
            certain[number] |= coverage.terms_covering(number)
        for child in graph.children[number]:
            passing[child] = joined(passing[child], passing[number])
            if (number, child) not in slicings:
                certain[child] = joined(certain[child], certain[number])
            if child in coverage.windows and graph.name_of(number) not in derivatives.SLICES:
                coverage.note_use(child, certain[number])
    if slicings:
        common = _leaves_behind_every_part(graph, slicings)
        sliced_by: dict[int, int] = collections.defaultdict(int)
        for number, stack in slicings:
            sliced_by[stack] |= certain[number]
        for stack, terms in sliced_by.items():
            for leaf in indices(common[stack]):
                certain[graph.accumulators[leaf]] |= terms
    # Most nodes have the very same int in both lists, which saves making a new one.
    doubtful = [0 if terms is sure else terms & ~sure for terms, sure in zip(passing, certain, strict=True)]
    return passing, doubtful


class _Coverage:
    """Collects the positions of each stack that each term uses through slices, or through slices of slices."""

    def __init__(self, graph: Graph, slicings: set[tuple[int, int]]) -> None:
        self.stacks = {stack for _, stack in slicings}
        self.windows: dict[int, tuple[int, slices.Window]] = {}  # for the node of a slice: its stack, and what it shows
        self._uses: dict[int, dict[slices.Window, int]] = {stack: {} for stack in self.stacks}  # with their terms
        if slicings:
            self._find_windows(graph, slicings)

    def _find_windows(self, graph: Graph, slicings: set[tuple[int, int]]) -> None:
        for number in reversed(graph.order):
            node = graph.nodes[number]
            for child in graph.children[number]:
                if (number, child) in slicings:
                    stack, whole = child, slices.window_of_join(graph.nodes[child], node)
                elif child in self.windows:
                    stack, whole = self.windows[child]
                else:
                    continue
                window = whole and slices.narrowed(whole, node)
                if window:
                    self.windows[number] = stack, window

    def note_use(self, number: int, terms: int) -> None:
        """Note that these terms use all of a node's result."""
        if number in self.windows:
            stack, window = self.windows[number]
            uses = self._uses[stack]
            uses[window] = uses.get(window, 0) | terms

    def terms_covering(self, stack: int) -> int:
        """Return the mask of the terms that use every position of the stack."""
        covered_up_to: dict[int, int] = collections.defaultdict(int)  # by the term's bit
        covering = 0
        uses = self._uses[stack]
        without_gaps = [window for window in uses if window.positions.step == 1]
        for window in sorted(without_gaps, key=lambda each: each.positions.start):
            for bit in indices(uses[window]):
                if window.positions.start <= covered_up_to[bit]:
                    covered_up_to[bit] = max(covered_up_to[bit], window.positions.stop)
                if covered_up_to[bit] == window.length:
                    covering |= 1 << bit
        return covering


def _leaves_behind_every_part(graph: Graph, slicings: set[tuple[int, int]]) -> dict[int, int]:
    """Return for each stack the leaves that any slice of it is sure to reach, as a mask over `graph.accumulators`."""
    common = {stack: 0 for _, stack in slicings}
    reached = [0] * len(graph.nodes)
    for position, number in enumerate(graph.accumulators):
        reached[number] = 1 << position
    for number in reversed(graph.order):
        children = graph.children[number]
        for child in children:
            behind = common[child] if (number, child) in slicings else reached[child]
            reached[number] = joined(reached[number], behind)
        # A part without a history is no child, and leads to no leaf.
        if number in common and len(children) == len(graph.edges_of(number)):
            common[number] = functools.reduce(operator.and_, (reached[child] for child in children))
    return common


def _slices_stack(graph: Graph, number: int, child: int) -> bool:
    """Tell whether a node takes a slice of its child, and the child joins tensors of different origins."""
    op = graph.ops[child]
    if op is None or op.role is not Role.JOIN or graph.name_of(number) not in derivatives.SLICES:
        return False
    # The steps of a recurrence come from one line, and any of them reaches the same parameters.
    origins: set[object] = set()
    for part in graph.children[child]:
        maker = graph.ops[part]
        if maker is None:
            origins.add(part)
        else:
            origins.add((maker.stack, maker.module))
    return len(origins) > 1


def executed_nodes(graph: Graph, targets: set[int] | None, accumulates: bool) -> list[int]:
    """Return the nodes that the engine executed, without accumulators. `targets` are those of the call's `inputs`."""
    inner = [number for number, children in enumerate(graph.children) if children]
    if targets is None:
        return inner
    leads_to_target = graph.above(targets)
    # `grad()` stops short of a target's own node, while `backward(inputs=...)` runs it.
    return [number for number in inner if leads_to_target[number] or (accumulates and number in targets)]


def gates_of(graph: Graph, summands: list[Summand], finest: list[Finest]) -> dict[int, dict[int, int]]:
    """Find the edges at which the sum of a loss ends and its terms begin. A term is measured by shutting the others.

    The result maps a node of the sum to those of its children that begin terms, each with the mask of these terms.
    `summands` must list each parent before its parts.
    """
    if len(finest) < 2:
        return {}
    beginning_at: dict[int, int] = collections.defaultdict(int)
    for bit, each in enumerate(finest):
        for summand in each.summands:
            for number in summand.value_nodes():
                beginning_at[number] |= 1 << bit
    adding = _ids_of_adding_ops(summands, finest)
    gates = {}
    for number, op in enumerate(graph.ops):
        if id(op) in adding:
            edges = {child: beginning_at[child] for child in graph.children[number] if child in beginning_at}
            if edges:
                gates[number] = edges
    return gates


def _ids_of_adding_ops(summands: list[Summand], finest: list[Finest]) -> set[int]:
    """Find the operations that combine the finest terms: all above them, and what puts a term into a vector."""
    tops = {summand for each in finest for summand in each.summands}
    inside_terms = set(tops)
    adding: set[int] = set()
    for summand in summands:
        if summand.parent in inside_terms:
            inside_terms.add(summand)
        if summand not in inside_terms:
            adding.update(id(op) for op in summand.chain)
        elif summand in tops:
            adding.update(id(op) for op in summand.chain if op.arithmetic.slot is not None)
            if summand.starts:
                adding.update(id(op) for op in summand.chain if op.role is Role.JOIN)
    return adding
