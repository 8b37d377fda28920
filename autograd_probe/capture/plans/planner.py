"""From a graph and its terms to a plan: which term reaches which parameter, and by which way.

Training repeats itself, so a plan is made once for each form of graph.
"""

from __future__ import annotations

import collections
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from autograd_probe import events
from autograd_probe.capture.backward.graph import Graph
from autograd_probe.capture.forward.functions import Role
from autograd_probe.capture.masks import Key, indices, joined, union
from autograd_probe.capture.plans.stations import Stations
from autograd_probe.capture.plans.term_names import Finest, Namer
from autograd_probe.capture.plans.terms import MOST_PIECES, Piece, Splitter
from autograd_probe.capture.records import MOST_CUTS, Leaf, Op, Taint, Trace, combine
from autograd_probe.capture.sites import DEEPEST
from autograd_probe.source.lines import Stack

if TYPE_CHECKING:
    from autograd_probe.capture.nan.origins import Checks
    from autograd_probe.capture.recorder import Recorder

ShareKey = tuple[str, Key, Taint | None]  # a state, the terms, and the cut
_SLICES = frozenset({"Select", "Slice", "Index", "Narrow"})
_COMPILED = (
    "a compiled region is one node of the graph, so each loss that uses any of its outputs seems to reach all its "
    "parameters; run once with TORCHDYNAMO_DISABLE=1 to tell them apart"
)
_REENTRANT = (
    "a reentrant checkpoint is one node of the graph, so each loss that uses any of its results seems to reach all "
    "its parameters; pass use_reentrant=False to tell them apart"
)
_DEEP_STACK = f"only the innermost {DEEPEST} frames of a call were kept, so names from the outer ones are missing"
_MANY_CUTS = f"only the nearest {MOST_CUTS} lines that cut a value are kept, so what lies behind others shows as -"


@dataclass(eq=False)
class Plan:
    """Holds numbers of nodes, and neither nodes nor operations."""

    flow: events.Flow
    finest: list[events.Term]  # a term's place here is its bit
    masks: list[int]  # for each node, the terms whose gradient passes it
    runs: list[int]  # the nodes that the call executes, without accumulators
    groups: list[list[events.Share]]  # for each variable, the shares in which gradient arrives
    values: dict[events.Term, list[int]] = field(default_factory=dict)  # the nodes that give each term's value
    seeds: list[list[int]] = field(default_factory=list)  # for each finest term, the nodes at which it begins
    first_use: dict[object, Stack | None] = field(default_factory=dict)  # where each line's result went first
    gates: dict[int, dict[int, int]] = field(default_factory=dict)  # for each node of a sum: the terms behind a child
    arrivals: dict[events.Share, list[events.Parameter]] | None = None  # when each variable gets its gradient
    checks: Checks | None = None
    signature: tuple[object, ...] = ()

    def terms_in(self, mask: int) -> list[events.Term]:
        return [self.finest[index] for index in indices(mask)]


class Planner:
    def __init__(self, recorder: Recorder, graph: Graph, leaves: list[Leaf], targets: list[int] | None) -> None:
        self.recorder, self.graph, self.leaves, self.targets = recorder, graph, leaves, targets
        self.shares: dict[ShareKey, list[events.Parameter]] = collections.defaultdict(list)
        self.arriving: list[tuple[ShareKey, ...]] = []  # for each variable
        self.reached: list[int] = []  # for each term, the leaves to which it has a path
        self._frozen_users: dict[int, list[Op]] | None = None

    def for_loss(self, call: Stack, accumulates: bool) -> Plan:
        graph, splitter = self.graph, Splitter(self.graph, self.leaves)
        namer = Namer(splitter, call)
        roots = []
        for position, root in enumerate(graph.roots):
            first = len(splitter.pieces)
            top = splitter.split(root)
            roots.append(namer.name(top, splitter.pieces[first:], position if len(graph.roots) > 1 else None))
        seeds = [[n for piece in finest.pieces for n in _seeds(piece)] for finest in namer.finest]
        plan = self._plan(events.Flow(roots), [finest.term for finest in namer.finest], seeds, accumulates)
        by_op = {id(op): number for number, op in reversed(list(enumerate(graph.ops)))}
        for term, pieces in namer.pieces_of.items():
            plan.values[term] = [by_op[id(op)] for piece in pieces for op in piece.chain]
        for bit, finest in enumerate(namer.finest):
            self._note_unreached(plan, bit, finest, namer.finest)
        plan.gates = _gates(graph, splitter.pieces, namer.finest)
        plan.flow.weights = self._only_weights(namer.finest)
        if splitter.cut_short:
            plan.flow.limits.append(f"a loss was split into its first {MOST_PIECES:,} pieces only")
        return self._finish(plan, namer.finest)

    def for_nested(self, outer: Plan, node: int | None, accumulates: bool) -> Plan:
        """A reentrant checkpoint's backward carries the terms that arrive at its node."""
        mask = outer.masks[node] if node is not None else (1 << len(outer.finest)) - 1
        seeds = [self.graph.roots if mask >> bit & 1 else [] for bit in range(len(outer.finest))]
        plan = self._plan(events.Flow(outer.flow.roots), outer.finest, seeds, accumulates)
        for number, op in enumerate(self.graph.ops):
            for leaf in op.leaves if op and op.frozen else ():
                if leaf.record and op and op.frozen & leaf.fed:
                    self.shares["through", Key(plan.masks[number]), None].append(leaf.record)
        plan.seeds = [[] for _ in seeds]  # the terms begin in the outer graph
        return self._finish(plan, [])

    def _plan(self, flow: events.Flow, finest: list[events.Term], seeds: list[list[int]], accumulates: bool) -> Plan:
        graph = self.graph
        masks, doubtful = self._spread(seeds)
        wanted = None if self.targets is None else set(self.targets)
        leads = None if wanted is None else graph.above(wanted)
        runs = [
            number
            for number, children in enumerate(graph.children)
            if children and (leads is None or leads[number] or (accumulates and wanted and number in wanted))
        ]
        zero = sum(1 << bit for bit, term in enumerate(finest) if term.zero)
        everything = (1 << len(finest)) - 1
        self.reached = [0] * len(finest)
        leaves_by_mask: dict[Key, int] = collections.defaultdict(int)
        for number, leaf in zip(graph.accumulators, self.leaves, strict=True):
            mask = masks[number] or everything
            leaves_by_mask[Key(mask)] |= leaf.fed
            if wanted is not None and number not in wanted:
                states = [("excluded", mask if accumulates else 0)]
            else:
                unsure = doubtful[number] & ~zero
                states = [("reached", mask & ~zero & ~unsure), ("maybe-zero", unsure), ("weight-0", mask & zero)]
            keys = [(state, Key(terms), None) for state, terms in states if terms and leaf.record]
            self.arriving.append(tuple(key for key in keys if key[0] != "excluded"))
            for key in keys:
                assert leaf.record
                self.shares[key].append(leaf.record)
        for mask, leaves in leaves_by_mask.items():
            for bit in indices(mask):
                self.reached[bit] = joined(self.reached[bit], leaves)
        return Plan(flow, finest, masks, runs, [], seeds=seeds)

    def _spread(self, seeds: list[list[int]]) -> tuple[list[int], list[int]]:
        """The terms that pass each node, and those among them that come only through a slice of a stack."""
        graph = self.graph
        sure, any_way = [0] * len(graph.nodes), [0] * len(graph.nodes)
        for bit, numbers in enumerate(seeds):
            for number in numbers:
                sure[number] = any_way[number] = any_way[number] | 1 << bit
        for number in graph.order:
            for child in graph.children[number]:
                any_way[child] = joined(any_way[child], any_way[number])
                if not self._slices_stack(number, child):
                    sure[child] = joined(sure[child], sure[number])
        return any_way, [0 if some is certain else some & ~certain for some, certain in zip(any_way, sure, strict=True)]

    def _slices_stack(self, number: int, child: int) -> bool:
        graph = self.graph
        op = graph.ops[child]
        if op is None or op.kind.role is not Role.JOIN or graph.name_of(number) not in _SLICES:
            return False
        # The steps of a recurrence come from one line, and any of them reaches the same parameters.
        made = {(part.stack, part.module) if (part := graph.ops[n]) else n for n in graph.children[child]}
        return len(made) > 1

    def _note_unreached(self, plan: Plan, bit: int, finest: Finest, siblings: list[Finest]) -> None:
        """What fed the term and gets no gradient from it."""
        value, parameters = Trace(), self.recorder.parameters
        combine(value, [trace for piece in finest.pieces if (trace := piece.dead or self._top_op(piece))])
        parameters.name_all_in(value.fed)
        taken, own = self.reached[bit], Key(1 << bit)
        passed = 0
        if value.frozen & ~taken:
            users = self._using_frozen(plan).get(bit, ())
            passed = union(leaf.fed for op in users for leaf in op.leaves if op.frozen & leaf.fed) & ~taken
            self.shares["through", own, None] += parameters.in_mask(passed)
        taken |= passed
        for taint in sorted(value.cuts, key=lambda taint: taint.kind == "discrete"):
            if taint.kind != "copy" and (behind := taint.fed & ~taken):
                self.shares["cut", own, taint] += parameters.in_mask(behind)
                taken |= behind
        if len(value.cuts) >= MOST_CUTS and value.fed & ~taken and _MANY_CUTS not in plan.flow.limits:
            plan.flow.limits.append(_MANY_CUTS)
        self.shares["frozen", own, None] += parameters.in_mask(value.frozen & ~taken)
        if all(piece.dead for piece in finest.pieces) and (cuts := [t for t in value.cuts if t.kind != "copy"]):
            term = finest.term
            term.cut = self.recorder.cuts.described(cuts[0])
            term.baseline = all(
                piece.in_difference and piece.dead and not piece.dead.weighted for piece in finest.pieces
            )
            term.offset = cuts[0].spent or _is_straight_through([s for s in siblings if s.term.parent is term.parent])

    def _top_op(self, piece: Piece) -> Trace | None:
        return (None if piece.top is None else self._own_op(piece.top)) or piece.leaf

    def _own_op(self, number: int) -> Op | None:
        op = self.graph.ops[number]
        return op if op is not None and op.owner is self.recorder.tensors.owner else None

    def _using_frozen(self, plan: Plan) -> dict[int, list[Op]]:
        """For each term, the operations on its way that take a frozen parameter."""
        if self._frozen_users is None:
            self._frozen_users = collections.defaultdict(list)
            for number, mask in enumerate(plan.masks):
                if (op := self._own_op(number)) and any(op.frozen & leaf.fed for leaf in op.leaves):
                    for bit in indices(mask):
                        self._frozen_users[bit].append(op)
        return self._frozen_users

    def _only_weights(self, finest: list[Finest]) -> Sequence[events.Parameter]:
        graph = self.graph
        weights = {n for each in finest for piece in each.pieces for n in _weights(piece)}
        if not weights or len(finest) < 2 and sum(len(each.pieces) for each in finest) < 2:
            return ()
        values = [piece.top for each in finest for piece in each.pieces if piece.top is not None]
        elsewhere = set(graph.below(*values, avoiding=weights))
        pairs = zip(graph.accumulators, self.leaves, strict=True)
        return [leaf.record for number, leaf in pairs if number not in elsewhere and leaf.record]

    def _finish(self, plan: Plan, finest: list[Finest]) -> Plan:
        graph, flow, cuts = self.graph, plan.flow, self.recorder.cuts
        made = {
            key: events.Share(key[0], plan.terms_in(key[1]), records, key[2] and cuts.described(key[2]))
            for key, records in self.shares.items()
            if records
        }
        flow.shares = list(made.values())
        groups = {keys: [made[key] for key in keys] for keys in dict.fromkeys(self.arriving)}
        plan.groups = [groups[keys] for keys in self.arriving]
        dead = [(bit, piece.dead) for bit, each in enumerate(finest) for piece in each.pieces if piece.dead]
        flow.links = Stations(graph, self.leaves, plan).links(dead, cuts.described)
        running = [op for number in plan.runs if (op := graph.ops[number])]
        running.sort(key=operator.attrgetter("serial"), reverse=True)
        flow.models = list({op.module.root: None for op in running if op.module and op.leaves})
        flow.criteria = list({op.stack: None for op in running if op.kind.is_criterion and op.stack})
        for number in sorted(plan.runs, key=graph.serial_of):
            user = graph.ops[number]
            for child in graph.children[number]:
                if user is not None and (maker := graph.ops[child]) is not None and maker is not user:
                    plan.first_use.setdefault((maker.stack, maker.module), user.stack)
        if any(graph.name_of(number) == "CompiledFunction" for number in plan.runs) and len(plan.finest) > 1:
            flow.limits.append(_COMPILED)
        if len(plan.finest) > 1 and graph.uses_several_results("CheckpointFunction"):
            flow.limits.append(_REENTRANT)
        if any(op.stack and op.stack.is_cut_off for op in running):
            flow.limits.append(_DEEP_STACK)
        return plan


def _seeds(piece: Piece) -> list[int]:
    return [] if piece.dead else [*(piece.starts or [piece.top] if piece.top is not None else []), *_weights(piece)]


def _gates(graph: Graph, pieces: list[Piece], finest: list[Finest]) -> dict[int, dict[int, int]]:
    """The edges at which the sum ends and its terms begin."""
    if len(finest) < 2:
        return {}
    tops: dict[int, int] = collections.defaultdict(int)
    ends = {piece for each in finest for piece in each.pieces}
    for bit, each in enumerate(finest):
        for piece in each.pieces:
            for top in piece.starts or ([] if piece.top is None else [piece.top]):
                tops[top] |= 1 << bit
    inside = set(ends)
    for piece in pieces:
        inside.update([piece] if piece.parent in inside else [])
    adding = {
        id(op)
        for piece in pieces
        for op in piece.chain
        if piece not in inside or (piece in ends and op.slot is not None)
    }
    return {
        number: gates
        for number, op in enumerate(graph.ops)
        if id(op) in adding and (gates := {child: tops[child] for child in graph.children[number] if child in tops})
    }


def _weights(piece: Piece | None) -> list[int]:
    found: list[int] = []
    while piece is not None:
        found += piece.weights
        piece = piece.weighted_above
    return found


def _is_straight_through(siblings: list[Finest]) -> bool:
    """Whether a summand was cut from another, or from its difference to one."""
    pieces = [piece for sibling in siblings for piece in sibling.pieces]
    live = {op.stack for piece in pieces for op in piece.chain}
    return any(not live.isdisjoint(taint.related) for piece in pieces if piece.dead for taint in piece.dead.cuts)
