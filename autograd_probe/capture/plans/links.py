"""Folds a graph to its layers, and to the links along which gradient goes from one layer to the next.

A layer is a module that holds parameters directly, or a bare parameter. For `head(body(x).relu()).sum()` there are two
links: from the loss to `head`, and from `head` to `body`. Sets of layers, like sets of terms, are masks.
"""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Callable

from autograd_probe import events
from autograd_probe.capture.state.graph import Graph
from autograd_probe.capture.state.masks import Key, indices, joined, without
from autograd_probe.capture.state.plan import Plan
from autograd_probe.capture.state.provenance import (
    CutPoint,
    Detached,
    Leaf,
    likeliest_first,
)

Layer = events.Module | events.Parameter
LOSS = 1  # the mask that stands for the losses themselves among the layers


class LinkFinder:
    """Finds the links of one graph. The plan must already have its masks, its seeds and its flow's shares."""

    def __init__(self, graph: Graph, leaves: list[Leaf], plan: Plan) -> None:
        self._graph, self._plan = graph, plan
        self._masks: dict[Layer | None, int] = {None: LOSS}  # in the order of their bits
        # The terms that go from some layers to some others, and the cut that stops them if there is one.
        self._passages: dict[tuple[Key, Key, CutPoint | None], int] = collections.defaultdict(int)
        self._layers_at = [0] * len(graph.nodes)  # for each node, the layers whose parameters it takes
        for number, leaf in zip(graph.accumulators, leaves, strict=True):
            self._note_use(number, leaf)
        for number, op in enumerate(graph.ops):
            if op is not None:
                for leaf in op.leaves:
                    self._note_use(number, leaf)

    def links(self, dead: list[tuple[int, Detached]], describe: Callable[[CutPoint], events.Cut]) -> list[events.Link]:
        """Return all links. `dead` has, for each summand that lost its history, its term's bit and its provenance."""
        self._follow_gradient()
        self._follow_cuts(dead)
        layers = list(self._masks)
        terms_in = functools.cache(self._plan.terms_in)
        links = []
        for (source, target, cut), terms in self._passages_by_pair().items():
            layer = layers[target]
            if layer:
                described = describe(cut) if cut else None
                links.append(events.Link(layers[source], layer, terms_in(Key(terms)), described))
        return links

    def _passages_by_pair(self) -> dict[tuple[int, int, CutPoint | None], int]:
        """Break the passages between sets of layers into ones between two layers, given by their bits."""
        by_pair: dict[tuple[int, int, CutPoint | None], int] = collections.defaultdict(int)
        for (sources, targets, cut), terms in self._passages.items():
            if not terms:
                continue
            for source, target in itertools.product(indices(sources), indices(targets)):
                if source != target:
                    by_pair[source, target, cut] |= terms
        return by_pair

    def _note_use(self, number: int, leaf: Leaf) -> None:
        if leaf.record and not leaf.record.is_input:
            self._layers_at[number] = joined(self._layers_at[number], self._mask_of(leaf))

    def _add_passage(self, sources: int, targets: int, terms: int, cut: CutPoint | None = None) -> None:
        self._passages[Key(sources), Key(targets), cut] |= terms

    def _mask_of(self, leaf: Leaf | None) -> int:
        """Return the mask of the leaf's layer, which gets its bit when first seen. A leaf without a name has none."""
        if leaf is None or not leaf.record:
            return 0
        record = leaf.record
        if record.is_input and record.anonymous:
            return 0
        layer = record.module or record
        if layer not in self._masks:
            self._masks[layer] = 1 << len(self._masks)
        return self._masks[layer]

    def _follow_gradient(self) -> None:
        """Link each layer to the first layers below it, leaving out those that also lie behind one of the others.

        Without that exception, residual connections would link every block to all blocks before it.
        """
        graph, masks = self._graph, self._plan.masks
        nearest = [0] * len(masks)  # for each node, the first layers at or below it
        behind = [0] * len(masks)  # for each node, the layers that lie below another layer
        for number in reversed(graph.order):
            own = self._layers_at[number]
            near = far = 0
            for child in graph.children[number]:
                if nearest[child] is not own:  # a layer's own parameter would only be taken out again
                    near = joined(near, nearest[child])
                far = joined(far, behind[child])
            near = without(near, own)
            first = without(near, far) or near
            if own:
                nearest[number] = own
                behind[number] = without(joined(near, far), own)
                if near:
                    self._add_passage(own, first, masks[number])
            else:
                nearest[number] = first
                behind[number] = far
        for bit, numbers in enumerate(self._plan.seeds):
            for number in numbers:
                self._add_passage(LOSS, nearest[number], 1 << bit)

    def _follow_cuts(self, dead: list[tuple[int, Detached]]) -> None:
        """Link the layers above each cut to the last layer before it, for the terms that lose parameters to the cut."""
        plan = self._plan
        entering = [(LOSS, 1 << bit, likeliest_first(summand.cuts)[0]) for bit, summand in dead if summand.cuts]
        entering += self._cuts_entering_graph()
        cut_off = {(term, share.cut.stack) for share in plan.flow.shares if share.cut for term in share.terms}
        for sources, mask, cut in entering:
            terms = sum(1 << bit for bit in indices(mask) if (plan.finest[bit], cut.stack) in cut_off)
            self._add_passage(sources, self._mask_of(cut.nearest_parameter), terms, cut)

    def _cuts_entering_graph(self) -> list[tuple[int, int, CutPoint]]:
        """For each cut value that an operation takes, return the nearest layers above, the terms there, and the cut."""
        graph, plan = self._graph, self._plan
        if not any(op.entering_cuts for op in graph.distinct_ops):
            return []
        above = [0] * len(graph.nodes)
        for number in itertools.chain.from_iterable(plan.seeds):
            above[number] = LOSS
        passing: dict[Key, int] = collections.defaultdict(int)  # the terms that go through each set of layers
        for number, layers in enumerate(self._layers_at):
            if layers:
                passing[Key(layers)] |= plan.masks[number]
        by_layer: dict[int, int] = collections.defaultdict(int)
        for key, terms in passing.items():
            for layer in indices(key):
                by_layer[layer] |= terms
        entering = []
        for number in graph.order:
            layers = self._layers_at[number] or above[number]
            for child in graph.children[number]:
                above[child] = joined(above[child], layers)
            op, terms = graph.ops[number], plan.masks[number]
            if op is None or not op.entering_cuts:
                continue
            for layer in indices(layers):  # where several heads share a cut value, each has only its own terms
                own = terms & by_layer.get(layer, terms)
                entering += [(1 << layer, own, cut) for cut in op.entering_cuts if own]
        return entering
