"""Records what became of each loss's gradient, merged over all iterations."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from autograd_probe import events
from autograd_probe.analysis.ledger import ARRIVING, Applied, Dropped, Ledger, Used
from autograd_probe.source.lines import Stack

MOST_LOSSES = 5000
_MOST_UNMERGED_FLOWS = 16

# This identifies a cut: by its own line or, if that lies before the block, by the first operation that it affected.
CutKey = tuple[Stack | None, Stack | None]


@dataclass(eq=False)
class LossRecord:
    """One record stands for all the losses or terms of one name that one line makes, under one chain of callers."""

    name: str
    stack: Stack | None
    root: bool = False  # backward was called on it
    by_function: bool = False  # it is named after the function that returned it
    parts: dict[LossRecord, bool] = field(default_factory=dict)  # its terms, and whether each is subtracted
    norms: dict[events.Parameter, float] = field(default_factory=dict)
    not_measured: str = ""  # why measure=True gave no norms


class Terms(NamedTuple):
    finest: tuple[LossRecord, ...]  # those that have no terms of their own
    sums: tuple[LossRecord, ...]  # those that they were parts of, in this backward


class Outcome(NamedTuple):
    """An outcome is one thing that became of some terms' gradient. The report shows it as a `Fate`."""

    terms: Terms
    state: str  # one of the report's STATES
    by: events.Optimizer | None = None  # for `applied`, None means by hand
    stack: Stack | None = None  # the line that cleared or excluded it
    cut: CutKey | None = None
    may_be_zero: bool = False  # it counts only where a norm that is not zero was measured
    through_copy: bool = False  # the step went to a copy of the parameter, as with float32 master weights
    reason: str = ""  # why the state is unknown


Outcomes = list[tuple[Outcome, Sequence[events.Parameter]]]


class Products(NamedTuple):
    """The dot products of two terms' gradients, with the norms of those same gradients."""

    dots: dict[events.Parameter, float]
    norms: tuple[dict[events.Parameter, float], dict[events.Parameter, float]]


class Losses:
    def __init__(self, ledger: Ledger) -> None:
        self.records: dict[tuple[str, Stack | None], LossRecord] = {}
        self.cuts: dict[CutKey, events.Cut] = {}
        self.links: dict[tuple[object, ...], tuple[events.Link, dict[LossRecord, None]]] = {}
        # For each optimizer, the parameters to which it applied gradient of unknown origin.
        self.unknown: dict[events.Optimizer | None, dict[events.Parameter, None]] = collections.defaultdict(dict)
        self.products: dict[tuple[LossRecord, LossRecord], Products] = {}
        self.freed: set[events.Module | events.Parameter] = set()  # where a backward met a freed graph
        self.limits: dict[str, None] = {}
        self.any_backward = False  # backward() has been called, and not only grad()
        self._ledger = ledger
        self._renamed: dict[tuple[str, Stack | None], LossRecord] = {}  # by the names that later terms may still bear
        self._outcomes: dict[Outcome, dict[events.Parameter, None]] = collections.defaultdict(dict)
        self._flows_since_split = 0
        self._unlinked: list[events.Flow] = []
        self._grad_calls: dict[Stack, events.Backward] = {}  # these count as losses if there is no backward()
        self._read_flows: weakref.WeakSet[events.Flow] = weakref.WeakSet()
        self._terms_of_share: weakref.WeakKeyDictionary[events.Share, Terms] = weakref.WeakKeyDictionary()
        self._early_measures: weakref.WeakKeyDictionary[events.Flow, events.Measured] = weakref.WeakKeyDictionary()

    def rename(self, stack: Stack, name: str) -> None:
        """Give the loss made at that stack the name that the user has chosen."""
        self.join_links()  # they look their records up by the old name
        if (name, stack) in self.records:
            return
        for key in [key for key, record in self.records.items() if record.stack is stack]:
            record = self._renamed[key] = self.records.pop(key)
            record.name = name
            self.records[name, stack] = record

    def fingerprint(self) -> object:
        """Return a value that is equal for blocks with the same table, and much cheaper to make than the table."""
        rows = set()
        for outcome, parameters in self.current_outcomes():
            terms = tuple((record.name, record.stack) for record in outcome.terms.finest)
            optimizer = outcome.by.name if outcome.by else None
            names = tuple([parameter.name for parameter in parameters])
            rows.add((terms, outcome.state, outcome.through_copy, optimizer, outcome.stack, outcome.cut, names))
        is_measured = any(record.norms or record.not_measured for record in self.records.values())
        return frozenset(rows), is_measured

    def current_outcomes(self) -> Outcomes:
        """Return each outcome with its parameters. Gradient that is still in a `.grad` is included as waiting."""
        if not self.any_backward:
            for event in self._grad_calls.values():
                self.note_paths(event, "waiting")
        outcomes: Outcomes = [(outcome, list(parameters)) for outcome, parameters in self._outcomes.items()]
        for contents, parameters in self._ledger.all_groups().items():
            for deposit in contents.deposits:
                if deposit.step is None and deposit.share.state == "reached":
                    outcomes.append((Outcome(self._terms(deposit.share), "waiting"), parameters))
        return outcomes

    def known_record(self, term: events.Term) -> LossRecord | None:
        """Return None for the output of a grad() that has not proved to be a loss."""
        key = term.name, term.stack
        return self.records.get(key) or self._renamed.get(key)

    def unknown_for(self, term: events.Term) -> Iterator[events.Parameter]:
        """Yield the parameters for which some backward left the fate of the term, or of a part of it, unknown."""
        record = self.records.get((term.name, term.stack))
        for outcome, parameters in self._outcomes.items():
            if outcome.state == "unknown" and record in (*outcome.terms.finest, *outcome.terms.sums):
                yield from parameters

    def note_paths(self, event: events.Backward, state: str) -> None:
        """Give that state to all that a call reaches. This is for a call whose gradients the ledger can't follow."""
        self._read_flow(event.flow, event.stack, is_outermost=event.outer is None)
        for share in event.flow.shares:
            if share.state == "reached":
                self._note(Outcome(self._terms(share), state), share.parameters)
            elif share.state in ARRIVING:
                self._note(Outcome(self._terms(share), share.state), share.parameters)

    def join_links(self) -> None:
        """Merge the links of the latest flows into `links`. This is put off, since only a report needs them."""
        flows, self._unlinked = self._unlinked, []
        for flow in flows:
            for link in flow.links:
                cut_at = link.cut.stack if link.cut else None
                _, records = self.links.setdefault((link.source, link.target, cut_at), (link, {}))
                records.update(dict.fromkeys(map(self._record, link.terms)))

    def on_backward(self, event: events.Backward) -> None:
        if event.accumulates:
            self.any_backward = True
            self._read_flow(event.flow, event.stack, is_outermost=event.outer is None)
        elif event.outer is None and (event.stack in self._grad_calls or len(self._grad_calls) < MOST_LOSSES):
            self._grad_calls[event.stack] = event

    def on_interrupted(self, event: events.Interrupted) -> None:
        if event.backward is not None:
            self.note_interrupted(event.backward)

    def note_interrupted(self, backward: events.Backward) -> None:
        """A backward that was cut short still shows what its losses would have reached."""
        if backward.accumulates or not self.any_backward:
            self.note_paths(backward, "reached")
            for share in backward.flow.if_interrupted:
                self._note(Outcome(self._terms(share), share.state, reason=share.reason), share.parameters)

    def on_used(self, event: Used) -> None:
        """The output that was passed to grad() becomes a loss once its gradient is used for training."""
        if not event.call.accumulates:
            self._read_flow(event.call.flow, event.call.stack, is_outermost=True)

    def on_deposited(self, event: events.Deposited) -> None:
        if event.share.state != "reached":
            self._note(Outcome(self._terms(event.share), event.share.state), event.parameters)

    def on_applied(self, event: Applied) -> None:
        step = event.step
        optimizer = step.optimizer if isinstance(step, events.Step) else None
        state = "skipped" if step.skipped else "applied"
        for deposit in event.deposits:
            if deposit.share.state == "weight-0":
                continue
            terms = self._terms(deposit.share)
            may_be_zero = deposit.share.state != "reached"
            self._note(Outcome(terms, state, optimizer, may_be_zero=may_be_zero), event.parameters)
            if deposit.source is not None:
                self._note(Outcome(terms, state, optimizer, through_copy=True), [deposit.source])
        if event.unknown:
            self.unknown[optimizer].update(dict.fromkeys(event.parameters))

    def on_dropped(self, event: Dropped) -> None:
        state, stack = "reached", None  # all that is known of a deposit that was lost from view
        if event.clearing:
            state, stack = "cleared", event.clearing.stack
        for deposit in event.deposits:
            if deposit.share.state == "reached":
                self._note(Outcome(self._terms(deposit.share), state, stack=stack), event.parameters)

    def on_measured(self, event: events.Measured) -> None:
        if event.flow not in self._read_flows:
            # It waits in case the flow turns out to be a loss's. A value that held its own key would never be freed.
            self._early_measures[event.flow] = replace(event, flow=events.Flow(event.flow.roots))
            return
        for root in event.flow.roots:
            for term in root.family():
                record = self._record(term)
                record.not_measured = event.obstacle
                record.norms.update(event.norms.get(term, {}))
        for one, other, dots in (*event.dots, *event.dots_of_sums):
            norms = event.norms[one], event.norms[other]
            self.products[self._record(one), self._record(other)] = Products(dots, norms)

    def _read_flow(self, flow: events.Flow, stack: Stack, is_outermost: bool) -> None:
        """Record what the graph alone says: the losses, their terms, and the parameters that get no gradient."""
        if flow in self._read_flows:
            return
        self._read_flows.add(flow)
        if is_outermost:
            for root in flow.roots:
                self._record(root).root = True
                for term in root.family():
                    self._record(term).parts.update({self._record(part): part.subtracted for part in term.parts})
        for share in flow.shares:
            cut_key = None
            if share.cut:
                cut_key = _key_of(share.cut)
                self.cuts.setdefault(cut_key, share.cut)
            if share.state not in ARRIVING:
                excluded_at = stack if share.state == "excluded" else None
                outcome = Outcome(self._terms(share), share.state, stack=excluded_at, cut=cut_key, reason=share.reason)
                self._note(outcome, share.parameters)
        self._unlinked.append(flow)
        if len(self._unlinked) > _MOST_UNMERGED_FLOWS:
            self.join_links()
        self._flows_since_split += 1
        if self._flows_since_split > _MOST_UNMERGED_FLOWS:
            self._split_outcomes()
        self.limits.update(dict.fromkeys(flow.limits))
        measured = self._early_measures.pop(flow, None)
        if measured:
            self.on_measured(measured)

    def _split_outcomes(self) -> None:
        """File each outcome under its terms one by one.

        Terms that fare alike share an outcome, which keeps a steady step cheap. But where each step draws other tasks,
        there is no end to their combinations.
        """
        self._flows_since_split = 0
        joint = [outcome for outcome in self._outcomes if len(outcome.terms.finest) + len(outcome.terms.sums) > 1]
        for outcome in joint:
            parameters = self._outcomes.pop(outcome)
            singles = [Terms((record,), ()) for record in outcome.terms.finest]
            singles += [Terms((), (record,)) for record in outcome.terms.sums]
            for terms in singles:
                self._outcomes[outcome._replace(terms=terms)].update(parameters)

    def _record(self, term: events.Term) -> LossRecord:
        key = term.name, term.stack
        if key not in self.records and len(self.records) >= MOST_LOSSES:
            self.limits[f"losses and terms after the first {MOST_LOSSES:,} are shown as one, named (others)"] = None
            key = "(others)", None
        if key not in self.records:
            self.records[key] = LossRecord(*key, by_function=term.by_function)
        return self.records[key]

    def _terms(self, share: events.Share) -> Terms:
        if share not in self._terms_of_share:
            sums: dict[events.Term, None] = {}
            for term in share.terms:
                parent = term.parent
                while parent is not None and parent not in sums:
                    sums[parent] = None
                    parent = parent.parent
            finest = tuple(map(self._record, share.terms))
            self._terms_of_share[share] = Terms(finest, tuple(map(self._record, sums)))
        return self._terms_of_share[share]

    def _note(self, outcome: Outcome, parameters: Iterable[events.Parameter]) -> None:
        self._outcomes[outcome].update(dict.fromkeys(parameters))


def _key_of(cut: events.Cut) -> CutKey:
    if cut.stack is None:
        return None, cut.at
    return cut.stack, None
