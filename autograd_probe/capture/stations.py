"""Folds a graph to its stations, the modules that hold parameters, and the links by which gradient passes them."""

from __future__ import annotations

import collections
from typing import TYPE_CHECKING

from autograd_probe import events
from autograd_probe.capture.graph import Graph
from autograd_probe.capture.records import Leaf, Taint, Trace, indices

if TYPE_CHECKING:
    from autograd_probe.capture.flow import Plan
    from autograd_probe.capture.recorder import Recorder

Station = events.Module | events.Parameter
LOSS = 1  # the bit that stands for the losses themselves


def station_of(leaf: Leaf | None) -> Station | None:
    record = leaf.record if leaf else None
    return None if not record or (record.is_input and record.anonymous) else record.module or record


def links(
    recorder: Recorder,
    graph: Graph,
    leaves: list[Leaf],
    plan: Plan,
    seeds: list[list[int]],
    dead: list[tuple[int, Trace]],
) -> list[events.Link]:
    bits: dict[Station | None, int] = {None: LOSS}

    def bit_of(leaf: Leaf | None) -> int:
        station = station_of(leaf)
        return bits.setdefault(station, 1 << len(bits)) if station else 0

    own = [0] * len(graph.nodes)
    for number, leaf in zip(graph.accumulators, leaves, strict=True):
        own[number] = 0 if leaf.record and leaf.record.is_input else bit_of(leaf)
    for number, op in enumerate(graph.ops):
        for leaf in op.leaves if op else ():
            own[number] |= 0 if leaf.record and leaf.record.is_input else bit_of(leaf)

    found: dict[tuple[int, int, Taint | None], int] = collections.defaultdict(int)
    nearest = _nearest_below(graph, own, plan.masks, found)
    above = [0] * len(graph.nodes)
    for bit, numbers in enumerate(seeds):
        for number in numbers:
            found[LOSS, nearest[number], None] |= 1 << bit
            above[number] |= LOSS
    entering = [(LOSS, 1 << bit, taint) for bit, trace in dead for taint in trace.cuts[:1]]
    for number in graph.order:
        here = own[number] or above[number]
        for child in graph.children[number]:
            above[child] |= here
        if (op := graph.ops[number]) is not None and op.entering and plan.masks[number]:
            entering += [(here, plan.masks[number], taint) for taint in op.entering]
    cut_off = {(term, share.cut.stack) for share in plan.flow.shares if share.cut for term in share.terms}
    for sources, mask, taint in entering:
        terms = sum(1 << bit for bit in indices(mask) if (plan.finest[bit], taint.stack) in cut_off)
        found[sources, bit_of(taint.last), taint] |= terms

    stations = list(bits)
    joined: dict[tuple[int, int, Taint | None], int] = collections.defaultdict(int)
    for (sources, targets, cut), mask in found.items():
        for source in indices(sources) if mask else ():
            for target in indices(targets):
                joined[source, target, cut] |= mask if source != target else 0
    return [
        events.Link(stations[source], station, plan.terms_in(mask), recorder.cuts.described(cut) if cut else None)
        for (source, target, cut), mask in joined.items()
        if mask and (station := stations[target])
    ]


def _nearest_below(
    graph: Graph, own: list[int], masks: list[int], found: dict[tuple[int, int, Taint | None], int]
) -> list[int]:
    """For each node, the first stations on its way down, leaving out those that lie behind one of the others."""
    nearest, behind = [0] * len(own), [0] * len(own)
    for number in reversed(graph.order):
        near = far = 0
        for child in graph.children[number]:
            near |= nearest[child]
            far |= behind[child]
        if own[number]:
            near &= ~own[number]
            if near:
                found[own[number], near & ~far or near, None] |= masks[number]
            nearest[number], behind[number] = own[number], (near | far) & ~own[number]
        else:
            nearest[number], behind[number] = near & ~far or near, far
    return nearest
