"""Makes the plan of a backward: which term reaches which parameter, and why it misses others that fed it.

The steps are to split each loss into summands (`splitting`), make terms of them (`term_tree`), follow the terms down
the graph (`reach`), sort the parameters into shares (here), and fold the graph to its layers (`links`). A share is a
set of parameters that stand in the same relation to the same terms. Its state is one of these:

- `reached`: the terms' gradient arrives.
- `maybe-zero`: it arrives only through a slice of a stack, so it may be all zeros.
- `weight-0`: the terms are multiplied by zero.
- `excluded`: there is a path, but `backward(inputs=...)` leaves the parameters out.
- `unknown`: the graph has a path, but it leads through a node that may not pass these terms on (`opaque`).
- `through`: the parameters are frozen, and gradient passes an operation that uses them.
- `cut`: they fed the terms, but a line such as `detach()` lies between. A moot cut, such as that of an index, makes no
  share, unless it is why the term trains nothing at all.
- `frozen`: they fed the terms and are frozen, and gradient doesn't pass them.

Planning takes time linear in the graph, and never recurses over it. A mask of leaves is a long int in a large model, so
none is made without need.
"""

from __future__ import annotations

import collections
import operator
from collections.abc import Sequence

from autograd_probe import events
from autograd_probe.capture.naming.parameters import Parameters
from autograd_probe.capture.plans import expansion, frozen, opaque, reach
from autograd_probe.capture.plans.addends import addends_of
from autograd_probe.capture.plans.links import LinkFinder
from autograd_probe.capture.plans.splitting import MOST_SUMMANDS, Splitter, Summand
from autograd_probe.capture.plans.term_tree import Finest, TermTree
from autograd_probe.capture.state.graph import Graph
from autograd_probe.capture.state.masks import Key, indices, joined, union
from autograd_probe.capture.state.op import Op
from autograd_probe.capture.state.plan import Entry, Plan
from autograd_probe.capture.state.provenance import (
    MOST_CUTS,
    CutPoint,
    Leaf,
    Provenance,
    likeliest_first,
    may_have_lost_cuts,
)
from autograd_probe.capture.state.sites import DEEPEST
from autograd_probe.source.lines import Stack

ShareKey = tuple[str, Key, CutPoint | None]  # a state, the mask of the terms, and the cut
_JOINT = "joint"  # gradient arrives, but it is unknown from which of the terms; published as reached by their sum
_DEEP_STACK = f"only the innermost {DEEPEST} frames of a call were saved, so names from the outer ones are missing"
_MANY_CUTS = f"only the nearest {MOST_CUTS} lines that cut a value are saved"
_LOST_CUT = "these parameters fed the loss by way of a cut whose line was not saved"


class Planner:
    """Makes one plan, by either `for_loss` or `for_nested`.

    `leaves` has the record of each of the graph's variables. `targets` are the nodes of the call's `inputs`, if it has
    any. Below, `accumulates` is true for `backward()` and false for `grad()`.
    """

    def __init__(self, parameters: Parameters, graph: Graph, leaves: list[Leaf], targets: list[int] | None) -> None:
        self.parameters = parameters
        self.tensors = parameters.tensors
        self.real_graph = graph
        self.expanded = expansion.expanded(graph, parameters.tensors)
        self.graph = self.expanded or graph
        self.leaves = leaves
        self._targets = None if targets is None else set(targets)
        self._shares: dict[ShareKey, list[events.Parameter]] = collections.defaultdict(list)
        self.transparent: set[int] = set()  # the opaque nodes that an earlier backward showed to lose no term
        self._unknown: dict[tuple[Key, str], list[events.Parameter]] = collections.defaultdict(list)  # with reasons
        self._arriving: list[tuple[ShareKey, ...]] = []  # for each variable, the shares that bring it gradient
        self._reached: list[int] = []  # for each finest term, the mask of the leaves to which it has a path
        self._passed: dict[int, int] | None = None  # for each finest term, the mask of the frozen parameters on its way

    def for_loss(self, call: Stack, accumulates: bool) -> Plan:
        """Plan a backward that the user's program started at `call`."""
        graph = self.graph
        splitter = Splitter(graph, self.leaves)
        tree = TermTree(call)
        losses = []
        for position, root in enumerate(graph.roots):
            whole = splitter.split(root)
            losses.append(tree.add_loss(whole, position if len(graph.roots) > 1 else None))
        finest = tree.finest
        seeds = [reach.seeds_of(each) for each in finest]
        plan = self._start(events.Flow(losses), [each.term for each in finest], seeds, accumulates)
        plan.values = _value_nodes(graph, tree)
        plan.addends = addends_of(graph, splitter.summands, tree)
        for bit, each in enumerate(finest):
            provenance = self._provenance_of(each)
            self._share_unreached(plan, bit, provenance)
            self._describe_if_dead(each, provenance, finest)
        plan.gates = reach.gates_of(graph, splitter.summands, finest)
        plan.choices = splitter.picks.choices
        plan.flow.weights = self._only_weights(finest)
        if splitter.cut_short:
            plan.flow.limits.append(f"a loss was split into its first {MOST_SUMMANDS:,} pieces only")
        return self._finish(plan, finest)

    def for_nested(self, outer: Plan, node: int | None, results: list[int | None], accumulates: bool) -> Plan:
        """Plan a backward that runs inside another, as that of a reentrant checkpoint does.

        It has no terms of its own. It carries those that arrive at `node` in the outer graph, or all if that is None.
        `results` says, where that is known, which of the node's results each root stands for.
        """
        at_roots = opaque.entries_at_roots(outer, node, results)
        seeds: list[list[int]] = [[] for _ in outer.finest]
        for root, entry in zip(self.graph.roots, at_roots, strict=True):
            for bit in indices(entry.passing):
                seeds[bit].append(root)
        plan = self._start(events.Flow(outer.flow.roots), outer.finest, seeds, accumulates, at_roots)
        if node is not None and None not in results:
            opaque.note_if_transparent(outer, node, self.graph, self.leaves)
        for terms, passed in frozen.passed_by_terms(self.graph, self.leaves, plan.masks, self.tensors).items():
            if terms:
                self._shares["through", terms, None] += self.tensors.parameters_in(passed)
        plan.seeds = [[] for _ in seeds]  # the terms begin in the outer graph
        return self._finish(plan, [])

    def _start(
        self,
        flow: events.Flow,
        terms: list[events.Term],
        seeds: list[list[int]],
        accumulates: bool,
        at_roots: Sequence[Entry] = (),
    ) -> Plan:
        """Follow the terms from their seeds, and put each of the graph's variables into its shares."""
        graph = self.graph
        masks, doubtful = reach.spread(graph, seeds)
        hidden = opaque.OpaqueNodes(graph, masks, seeds, self.transparent)
        hidden.follow(at_roots)
        zero = sum(1 << bit for bit, term in enumerate(terms) if term.zero)
        # A leaf that no term claims counts for all of them, but behind a checkpoint's unused result it gets only zeros.
        unclaimed = 0 if at_roots else (1 << len(terms)) - 1
        leaves_by_terms: dict[Key, int] = collections.defaultdict(int)
        given_zeros = []
        for number, leaf in zip(graph.accumulators, self.leaves, strict=True):
            if self.expanded and number not in self.expanded.reached:
                self._arriving.append(())
                if accumulates and leaf.record and (self._targets is None or number in self._targets):
                    given_zeros.append(leaf.record)
                continue
            mask = masks[number] or unclaimed
            leaves_by_terms[Key(mask)] |= leaf.leaf_mask
            if self._targets is None or number in self._targets:
                lost = hidden.lost[number] & ~zero
                if lost and leaf.record:
                    self._unknown[Key(lost), hidden.reasons.get(number, "")].append(leaf.record)
                jointly = 0 if hidden.may_get_only_zeros(number) else lost
                self._arriving.append(self._share_reached(leaf, mask & ~lost, doubtful[number] & ~lost, zero, jointly))
            else:
                self._arriving.append(())
                if accumulates and mask and leaf.record:
                    self._shares["excluded", Key(mask), None].append(leaf.record)
        self._reached = [0] * len(terms)
        for mask, leaves in leaves_by_terms.items():
            for bit in indices(mask):
                self._reached[bit] = joined(self._reached[bit], leaves)
        flow.given_zeros = given_zeros
        executed = reach.executed_nodes(self.real_graph, self._targets, accumulates)
        plan = Plan(flow, terms, masks, executed, groups=[], seeds=seeds, transparent=self.transparent)
        plan.entries, plan.lost_below = hidden.entries, hidden.lost_below
        return plan

    def _share_reached(self, leaf: Leaf, arriving: int, doubtful: int, zero: int, lost: int) -> tuple[ShareKey, ...]:
        """Put a leaf that gets gradient into its shares, and return their keys. The arguments are masks of terms."""
        if not leaf.record:
            return ()
        unsure = doubtful & ~zero
        sure = arriving & ~zero & ~unsure
        states = [("reached", sure), ("maybe-zero", unsure), ("weight-0", arriving & zero)]
        keys = tuple((state, Key(terms), None) for state, terms in states if terms)
        if not keys or (lost and not sure):
            keys += ((_JOINT, Key(lost), None),)
        for key in keys:
            self._shares[key].append(leaf.record)
        return keys

    def _provenance_of(self, finest: Finest) -> Provenance:
        """Return all that fed a term, whether or not gradient gets back to it."""
        sources: list[Provenance] = []
        for summand in finest.summands:
            source = summand.dead or self._own_op(summand.top) or summand.leaf
            if source:
                sources.append(source)
        provenance = Provenance()
        provenance.combine(sources)
        return provenance

    def _share_unreached(self, plan: Plan, bit: int, provenance: Provenance) -> None:
        """Put the parameters that fed a term but get no gradient from it into shares, each under its first reason."""
        self.parameters.name_all_in(provenance.leaf_mask)
        term = Key(1 << bit)
        explained = self._reached[bit]
        if provenance.frozen_mask & ~explained:
            passed = self._frozen_on_the_way(plan, bit) & ~explained
            self._shares["through", term, None] += self.tensors.parameters_in(passed)
            explained |= passed
        # A buffer may still bear a cut from the time before its layer was frozen.
        toggled = self.tensors.leaves_in(provenance.frozen_mask & provenance.leaf_mask & ~explained)
        frozen_now = union(leaf.leaf_mask for leaf in toggled if leaf.is_frozen_now)
        self._shares["frozen", term, None] += self.tensors.parameters_in(frozen_now)
        explained |= frozen_now
        has_real_cut = any(cut.standing is not events.Standing.MOOT and cut.kind != "copy" for cut in provenance.cuts)
        for cut in likeliest_first(provenance.cuts):
            behind = cut.leaf_mask & ~explained
            if cut.kind == "copy" or not behind:
                continue
            if cut.standing is events.Standing.MOOT and (has_real_cut or self._trains_anything(bit)):
                plan.flow.moot_cuts.append(self.tensors.described(cut._replace(leaf_mask=behind)))
            else:
                self._shares["cut", term, cut] += self.tensors.parameters_in(behind)
            explained |= behind
        unexplained = provenance.leaf_mask & ~explained
        if unexplained and may_have_lost_cuts(provenance.cuts):
            self._unknown[term, _LOST_CUT] += self.tensors.parameters_in(unexplained)
            if _MANY_CUTS not in plan.flow.limits:
                plan.flow.limits.append(_MANY_CUTS)
        self._shares["frozen", term, None] += self.tensors.parameters_in(provenance.frozen_mask & ~explained)

    def _trains_anything(self, bit: int) -> bool:
        """Tell whether a term reaches any leaf but those that were made anew from a value that had been cut."""
        return not all(leaf.cuts for leaf in self.tensors.leaves_in(self._reached[bit]))

    def _describe_if_dead(self, finest: Finest, provenance: Provenance, all_finest: list[Finest]) -> None:
        """If a term has no history at all, note the cuts on it, and the signs that this may be on purpose."""
        if not all(summand.dead for summand in finest.summands):
            return
        cuts = [cut for cut in likeliest_first(provenance.cuts) if cut.kind != "copy"]
        if not cuts:
            return
        term = finest.term
        term.cuts = list(map(self.tensors.described, cuts))
        term.baseline = all(map(_is_plainly_subtracted, finest.summands))
        term.offset = cuts[0].after_backward or _is_straight_through(term, all_finest)

    def _own_op(self, number: int | None) -> Op | None:
        """Return a node's operation if this probe recorded it. The masks of an earlier probe mean nothing here."""
        if number is None:
            return None
        op = self.graph.ops[number]
        if op is None or op.registry is not self.tensors.token:
            return None
        return op

    def _frozen_on_the_way(self, plan: Plan, bit: int) -> int:
        """Return the mask of the frozen parameters whose operations a term's gradient passes."""
        if self._passed is None:  # one walk serves all terms
            self._passed = collections.defaultdict(int)
            for terms, passed in frozen.passed_by_terms(self.graph, self.leaves, plan.masks, self.tensors).items():
                for each in indices(terms):
                    self._passed[each] = joined(self._passed[each], passed)
        return self._passed[bit]

    def _only_weights(self, finest: list[Finest]) -> Sequence[events.Parameter]:
        """Return the parameters that do nothing but weigh terms, such as `s` in `exp(-s) * fit + s + size`."""
        graph = self.graph
        summands = [summand for each in finest for summand in each.summands]
        weights = {number for summand in summands for number in summand.weight_nodes()}
        if not weights or len(summands) < 2:
            return ()
        tops = [summand.top for summand in summands if summand.top is not None]
        in_values = set(graph.below(*tops, avoiding=weights))
        leaves = zip(graph.accumulators, self.leaves, strict=True)
        return [leaf.record for number, leaf in leaves if number not in in_values and leaf.record]

    def _finish(self, plan: Plan, finest: list[Finest]) -> Plan:
        """Write the shares into the plan, and add the links and what the flow says of the graph as a whole."""
        graph, flow = self.graph, plan.flow
        self._publish_shares(plan)
        dead = [(bit, summand.dead) for bit, each in enumerate(finest) for summand in each.summands if summand.dead]
        flow.links = LinkFinder(graph, self.leaves, plan).links(dead, self.tensors.described)
        passed = self.expanded.passed(plan.executed) if self.expanded else plan.executed
        ops = (graph.ops[number] for number in passed)
        latest_first = sorted(filter(None, ops), key=operator.attrgetter("serial"), reverse=True)
        flow.models = list(dict.fromkeys(op.module.root for op in latest_first if op.module and op.leaves))
        possible_losses = [op for op in latest_first if op.kind.is_criterion or op.is_scalar]
        flow.criteria = list(dict.fromkeys(op.stack for op in possible_losses if op.stack))
        plan.first_use = _first_uses(self.real_graph, plan.executed)
        flow.if_interrupted = opaque.shares_in_checkpoints(graph, plan, self.tensors)
        if any(op.stack and op.stack.is_cut_off for op in latest_first):
            flow.limits.append(_DEEP_STACK)
        if self.expanded:
            self.expanded.project(plan)
        return plan

    def _publish_shares(self, plan: Plan) -> None:
        shares: dict[ShareKey, events.Share] = {}
        for key, records in self._shares.items():
            if records:
                state, terms, cut = key
                described = self.tensors.described(cut) if cut else None
                if state == _JOINT:
                    shares[key] = events.Share("reached", opaque.sum_above(plan.finest, terms), records)
                else:
                    shares[key] = events.Share(state, plan.terms_in(terms), records, described)
        plan.flow.shares = list(shares.values())
        for (terms, reason), records in self._unknown.items():
            plan.flow.shares.append(events.Share("unknown", plan.terms_in(terms), records, reason=reason))
        # Variables that are in the same shares get the same list.
        groups = {keys: [shares[key] for key in keys] for keys in dict.fromkeys(self._arriving)}
        plan.groups = [groups[keys] for keys in self._arriving]


def _value_nodes(graph: Graph, tree: TermTree) -> dict[events.Term, list[int]]:
    """For each term, return the first node of every operation on the chains of its summands."""
    first_node: dict[int, int] = {}
    for number, op in enumerate(graph.ops):
        first_node.setdefault(id(op), number)
    return {
        term: [first_node[id(op)] for summand in summands for op in summand.chain]
        for term, summands in tree.summands_of.items()
    }


def _first_uses(graph: Graph, executed: list[int]) -> dict[object, Stack | None]:
    """For each line and module that made a tensor, return where the forward first used such a tensor."""
    first_use: dict[object, Stack | None] = {}
    for number in sorted(executed, key=graph.serial_of):
        user = graph.ops[number]
        if user is None:
            continue
        for child in graph.children[number]:
            maker = graph.ops[child]
            if maker is not None and maker is not user:
                first_use.setdefault((maker.stack, maker.module), user.stack)
    return first_use


def _is_plainly_subtracted(summand: Summand) -> bool:
    """Tell whether a summand without history stands unweighted in a difference, as in `reward - baseline`."""
    return summand.in_difference and summand.dead is not None and not summand.dead.is_weighted


def _is_straight_through(term: events.Term, all_finest: list[Finest]) -> bool:
    """Tell whether the term's sum has a summand that was cut from another, as in `soft + (hard - soft).detach()`."""
    siblings = [each for each in all_finest if each.term.parent is term.parent]
    summands = [summand for sibling in siblings for summand in sibling.summands]
    live = {op.stack for summand in summands for op in summand.chain}
    cuts = [cut for summand in summands if summand.dead for cut in summand.dead.cuts]
    return any(not live.isdisjoint(cut.related) for cut in cuts)
