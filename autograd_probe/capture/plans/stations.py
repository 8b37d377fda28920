"""Folds a graph to its stations, the modules that hold parameters, and the links by which gradient passes them."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING

from autograd_probe import events
from autograd_probe.capture.backward.graph import Graph
from autograd_probe.capture.masks import Key, indices, joined, without
from autograd_probe.capture.records import Leaf, Taint, Trace

if TYPE_CHECKING:
    from autograd_probe.capture.plans.planner import Plan

Station = events.Module | events.Parameter
LOSS = 1  # the bit that stands for the losses themselves


class Stations:
    def __init__(self, graph: Graph, leaves: list[Leaf], plan: Plan) -> None:
        self._graph, self._plan = graph, plan
        self._bits: dict[Station | None, int] = {None: LOSS}
        self._passages: dict[tuple[Key, Key, Taint | None], int] = collections.defaultdict(int)  # the terms of each
        self._own = [0] * len(graph.nodes)  # for each node, the stations whose parameters it takes
        taken = [*zip(graph.accumulators, leaves, strict=True)]
        taken += [(number, leaf) for number, op in enumerate(graph.ops) if op for leaf in op.leaves]
        for number, leaf in taken:
            if leaf.record and not leaf.record.is_input:
                self._own[number] = joined(self._own[number], self._bit_of(leaf))

    def links(self, dead: list[tuple[int, Trace]], describe: Callable[[Taint], events.Cut]) -> list[events.Link]:
        """`dead` has the terms' summands that lost their history, each with its term's bit."""
        self._follow_gradient()
        self._follow_cuts(dead)
        between: dict[tuple[int, int, Taint | None], int] = collections.defaultdict(int)
        for (sources, targets, cut), terms in self._passages.items():
            for source, target in itertools.product(indices(sources), indices(targets)) if terms else ():
                if source != target:
                    between[source, target, cut] |= terms
        stations, terms_in = list(self._bits), functools.cache(self._plan.terms_in)
        return [
            events.Link(stations[source], station, terms_in(Key(terms)), describe(cut) if cut else None)
            for (source, target, cut), terms in between.items()
            if (station := stations[target])
        ]

    def _add(self, sources: int, targets: int, terms: int, cut: Taint | None = None) -> None:
        self._passages[Key(sources), Key(targets), cut] |= terms

    def _bit_of(self, leaf: Leaf | None) -> int:
        record = leaf.record if leaf else None
        if not record or (record.is_input and record.anonymous):
            return 0
        station = record.module or record
        return self._bits.get(station) or self._bits.setdefault(station, 1 << len(self._bits))

    def _follow_gradient(self) -> None:
        """From each station to the first ones on its way down, leaving out those that lie behind one of the others."""
        graph, masks = self._graph, self._plan.masks
        nearest, behind = [0] * len(masks), [0] * len(masks)
        for number in reversed(graph.order):
            own, near, far = self._own[number], 0, 0
            for child in graph.children[number]:
                near = near if nearest[child] is own else joined(near, nearest[child])
                far = joined(far, behind[child])
            near = without(near, own)
            first = without(near, far) or near
            if own and near:
                self._add(own, first, masks[number])
            nearest[number] = own or first
            behind[number] = without(joined(near, far), own) if own else far
        for bit, numbers in enumerate(self._plan.seeds):
            for number in numbers:
                self._add(LOSS, nearest[number], 1 << bit)

    def _follow_cuts(self, dead: list[tuple[int, Trace]]) -> None:
        graph, plan = self._graph, self._plan
        entering = [(LOSS, 1 << bit, taint) for bit, trace in dead for taint in trace.cuts[:1]]
        if any(op.entering for op in graph.distinct):
            above = [0] * len(graph.nodes)
            for number in itertools.chain.from_iterable(plan.seeds):
                above[number] = LOSS
            for number in graph.order:
                here = self._own[number] or above[number]
                for child in graph.children[number]:
                    above[child] = joined(above[child], here)
                if (op := graph.ops[number]) is not None and plan.masks[number]:
                    entering += [(here, plan.masks[number], taint) for taint in op.entering]
        cut_off = {(term, share.cut.stack) for share in plan.flow.shares if share.cut for term in share.terms}
        for sources, mask, taint in entering:
            terms = sum(1 << bit for bit in indices(mask) if (plan.finest[bit], taint.stack) in cut_off)
            self._add(sources, self._bit_of(taint.last), terms, taint)
