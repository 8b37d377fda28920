"""What became of each loss's gradient, merged over the iterations."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from autograd_probe import events
from autograd_probe.analysis.ledger import ARRIVING, Applied, Dropped, Ledger, Used
from autograd_probe.source.lines import Stack

MOST_LOSSES = 5000


@dataclass(eq=False)
class Entry:
    """A loss or a term, as one line under one chain of callers makes it."""

    name: str
    stack: Stack | None
    root: bool = False
    by_function: bool = False
    parts: dict[Entry, bool] = field(default_factory=dict)  # whether each is subtracted
    norms: dict[events.Parameter, float] = field(default_factory=dict)
    obstacle: str = ""


class Terms(NamedTuple):
    finest: tuple[Entry, ...]
    sums: tuple[Entry, ...]  # those that they were parts of, in this backward


class Fact(NamedTuple):
    terms: Terms
    state: str
    by: events.Optimizer | None = None  # None with `applied` means by hand
    stack: Stack | None = None
    cut: tuple[Stack | None, Stack | None] | None = None
    doubtful: bool = False


class Losses:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.entries: dict[tuple[str, Stack | None], Entry] = {}
        self.facts: dict[Fact, dict[events.Parameter, None]] = collections.defaultdict(dict)
        self.cuts: dict[tuple[Stack | None, Stack | None], events.Cut] = {}
        self.links: dict[tuple[object, ...], tuple[events.Link, dict[Entry, None]]] = {}
        self.unknown: dict[events.Optimizer | None, dict[events.Parameter, None]] = collections.defaultdict(dict)
        self.dots: dict[tuple[Entry, Entry], dict[events.Parameter, float]] = {}
        self.freed: set[events.Module | events.Parameter] = set()
        self.limits: dict[str, None] = {}
        self.any_backward = False
        self._unlinked: list[events.Flow] = []
        self._grad_calls: dict[Stack, events.Backward] = {}  # losses only if the block has no backward()
        self._entered: weakref.WeakSet[events.Flow] = weakref.WeakSet()
        self._of_share: weakref.WeakKeyDictionary[events.Share, Terms] = weakref.WeakKeyDictionary()
        self._measured: weakref.WeakKeyDictionary[events.Flow, events.Measured] = weakref.WeakKeyDictionary()

    def entry(self, term: events.Term) -> Entry:
        key = term.name, term.stack
        if key not in self.entries and len(self.entries) >= MOST_LOSSES:
            self.limits[f"losses and terms after the first {MOST_LOSSES:,} are shown as one, named (others)"] = None
            key = "(others)", None
        if key not in self.entries:
            self.entries[key] = Entry(*key, by_function=term.by_function)
        return self.entries[key]

    def rename(self, stack: Stack, name: str) -> None:
        self.join_links()
        for key in [key for key in self.entries if key[1] is stack and (name, stack) not in self.entries]:
            entry = self.entries[name, stack] = self.entries.pop(key)
            entry.name = name

    def fingerprint(self) -> object:
        """Equal for blocks that give the same table, and much cheaper than it."""
        return frozenset(
            (
                tuple((e.name, e.stack) for e in fact.terms.finest),
                fact.state,
                fact.by.name if fact.by else None,
                fact.stack,
                fact.cut,
                *(p.name for p in parameters),
            )
            for fact, parameters in self.current_facts()
        ), any(entry.norms or entry.obstacle for entry in self.entries.values())

    def _terms(self, share: events.Share) -> Terms:
        if share not in self._of_share:
            sums: dict[events.Term, None] = {}
            for term in share.terms:
                while term.parent is not None and term.parent not in sums:
                    sums[term := term.parent] = None
            self._of_share[share] = Terms(tuple(map(self.entry, share.terms)), tuple(map(self.entry, sums)))
        return self._of_share[share]

    def _note(self, fact: Fact, parameters: Iterable[events.Parameter]) -> None:
        self.facts[fact].update(dict.fromkeys(parameters))

    def on_backward(self, event: events.Backward) -> None:
        if event.accumulates:
            self.any_backward = True
            self.enter(event.flow, event.stack, is_outermost=event.outer is None)
        elif event.outer is None and (event.stack in self._grad_calls or len(self._grad_calls) < MOST_LOSSES):
            self._grad_calls[event.stack] = event

    def enter(self, flow: events.Flow, stack: Stack, is_outermost: bool = True) -> None:
        """What the graph alone says."""
        if flow in self._entered:
            return
        self._entered.add(flow)
        for root in flow.roots if is_outermost else ():
            self.entry(root).root = True
            for term in root.family():
                self.entry(term).parts.update({self.entry(part): part.subtracted for part in term.parts})
        for share in flow.shares:
            key = (share.cut.stack, share.cut.at if share.cut.stack is None else None) if share.cut else None
            if key and share.cut:
                self.cuts.setdefault(key, share.cut)
            if share.state not in ARRIVING:
                at = stack if share.state == "excluded" else None
                self._note(Fact(self._terms(share), share.state, stack=at, cut=key), share.parameters)
        self._unlinked.append(flow)
        if len(self._unlinked) > 16:
            self.join_links()
        self.limits.update(dict.fromkeys(flow.limits))
        if measured := self._measured.pop(flow, None):
            self.on_measured(measured)

    def join_links(self) -> None:
        """Put off, since only a report needs them."""
        flows, self._unlinked = self._unlinked, []
        for link in (link for flow in flows for link in flow.links):
            _, entries = self.links.setdefault(
                (link.source, link.target, link.cut.stack if link.cut else None), (link, {})
            )
            entries.update(dict.fromkeys(map(self.entry, link.terms)))

    def note_paths(self, event: events.Backward, state: str) -> None:
        """For a call whose gradients were not followed any further."""
        self.enter(event.flow, event.stack, event.outer is None)
        for share in event.flow.shares:
            if share.state in ARRIVING:
                self._note(
                    Fact(self._terms(share), state if share.state == "reached" else share.state), share.parameters
                )

    def on_used(self, event: Used) -> None:
        if not event.call.accumulates:
            self.enter(event.call.flow, event.call.stack)

    def on_deposited(self, event: events.Deposited) -> None:
        if event.share.state != "reached":
            self._note(Fact(self._terms(event.share), event.share.state), event.parameters)

    def on_applied(self, event: Applied) -> None:
        step = event.step if isinstance(event.step, events.Step) else None
        by, state = step.optimizer if step else None, "skipped" if step and step.skipped else "applied"
        for deposit in event.deposits:
            if deposit.share.state != "weight-0":
                entries = self._terms(deposit.share)
                self._note(Fact(entries, state, by, doubtful=deposit.share.state != "reached"), event.parameters)
                if deposit.source is not None:  # the model's own copy of master weights
                    self._note(Fact(entries, f"{state} elsewhere", by), [deposit.source])
        if event.unknown:
            self.unknown[by].update(dict.fromkeys(event.parameters))

    def on_dropped(self, event: Dropped) -> None:
        for deposit in event.deposits:
            if deposit.share.state == "reached":
                stack = event.clearing.stack if event.clearing else None
                self._note(
                    Fact(self._terms(deposit.share), "cleared" if stack else "reached", stack=stack), event.parameters
                )

    def on_measured(self, event: events.Measured) -> None:
        if event.flow not in self._entered:
            self._measured[event.flow] = events.Measured(
                events.Flow(event.flow.roots), event.norms, event.dots, event.obstacle
            )
            return
        for term in (term for root in event.flow.roots for term in root.family()):
            entry = self.entry(term)
            entry.obstacle = event.obstacle
            entry.norms.update(event.norms.get(term, {}))
        for one, other, dots in event.dots:
            self.dots[self.entry(one), self.entry(other)] = dots

    def current_facts(self) -> list[tuple[Fact, Sequence[events.Parameter]]]:
        """With what is still waiting now."""
        if not self.any_backward:
            for event in self._grad_calls.values():
                self.note_paths(event, "waiting")
        found: list[tuple[Fact, Sequence[events.Parameter]]] = [(fact, list(ps)) for fact, ps in self.facts.items()]
        for held, parameters in self.ledger.groups(self.ledger.held).items():
            waiting = [d.share for d in held.deposits if d.step is None and d.share.state == "reached"]
            found += [(Fact(self._terms(share), "waiting"), parameters) for share in waiting]
        return found
