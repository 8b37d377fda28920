"""Follows each deposit from its backward to the step that applies it, or the line that clears it.

Parameters whose gradients have had the same history share one `Held`, so most work is done once for each group.
"""

from __future__ import annotations

import collections
import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from autograd_probe import events
from autograd_probe.analysis.clock import Clock
from autograd_probe.source.lines import Stack

MOST_DEPOSITS = 64  # from different lines, in one gradient
_MANY_DEPOSITS = events.Limit(
    f"only the latest {MOST_DEPOSITS} different backwards that add to one .grad are told apart"
)
ARRIVING = ("reached", "maybe-zero", "weight-0")


@dataclass(eq=False)
class Call:
    """One call of backward() or grad(), with the backwards nested in it."""

    stack: Stack
    serial: int
    flow: events.Flow
    iteration: int
    accumulates: bool
    used: bool
    open: set[events.Parameter] = field(default_factory=set)  # neither applied nor cleared
    applied_by: dict[events.Optimizer, events.Step] = field(default_factory=dict)  # the first step of each
    cleared: list[events.Parameter] = field(default_factory=list)


class Deposit(NamedTuple):
    call: Call
    share: events.Share
    step: events.Step | events.HandUpdate | None = None  # has applied it to this parameter
    synced: bool | None = None
    source: events.Parameter | None = None  # the parameter whose gradient it was copied from


@dataclass(eq=False)
class Held:
    deposits: tuple[Deposit, ...] = ()
    unknown: bool = False  # it also holds gradient of unknown origin


EMPTY = Held()
UNKNOWN = Held(unknown=True)


# What the ledger tells the rules


@dataclass(eq=False)
class Applied:
    """`deposits` are as the step found them."""

    step: events.Step | events.HandUpdate
    parameters: Sequence[events.Parameter]
    deposits: Sequence[Deposit]
    unknown: bool


@dataclass(eq=False)
class Dropped:
    """Deposits were cleared, or lost from view, before any step."""

    parameters: Sequence[events.Parameter]
    deposits: Sequence[Deposit]
    clearing: events.Cleared | None


@dataclass(eq=False)
class Used:
    call: Call


class Ledger:
    def __init__(self, clock: Clock, tell: Callable[[object], None]) -> None:
        self.clock, self.tell = clock, tell
        self.held: dict[events.Parameter, Held] = {}
        self._calls: weakref.WeakKeyDictionary[events.Backward, Call] = weakref.WeakKeyDictionary()
        self._readings: weakref.WeakKeyDictionary[events.Reading, dict[events.Parameter, Held] | Call]
        self._readings = weakref.WeakKeyDictionary()

    def groups(self, parameters: Iterable[events.Parameter]) -> dict[Held, list[events.Parameter]]:
        parameters = list(parameters)
        helds = list(map(self.held.get, parameters, itertools.repeat(EMPTY)))
        if len(set(helds)) == 1:
            return {helds[0]: parameters}
        found = collections.defaultdict(list)
        for parameter, held in zip(parameters, helds, strict=True):
            found[held].append(parameter)
        return found

    def on_backward(self, event: events.Backward) -> None:
        call = self._calls.get(event.outer) if event.outer and event.accumulates else None
        if call is None:
            call = Call(event.stack, event.serial, event.flow, self.clock.iterations, event.accumulates, False)
        self._calls[event] = call
        if not event.accumulates:
            self._readings[event.reading] = call
        elif event.watched:
            self._use(call)

    def on_deposited(self, event: events.Deposited) -> None:
        call = self._calls.get(event.backward)
        if call is None:
            return
        call.open.update(event.parameters)
        new = Deposit(call, event.share, synced=event.synced)
        for held, parameters in self.groups(event.parameters).items():
            self.held.update(dict.fromkeys(parameters, self._with(held, [new])))

    def on_cleared(self, event: events.Cleared) -> None:
        self._drop(event.parameters, event if event.stack else None)

    def on_forgotten(self, event: events.Forgotten) -> None:
        self._drop(event.parameters, None)
        self.held.update(dict.fromkeys(event.parameters, UNKNOWN))

    def _drop(self, parameters: Sequence[events.Parameter], clearing: events.Cleared | None) -> None:
        for held, group in self.groups(parameters).items():
            self.held.update(dict.fromkeys(group, EMPTY))
            if fresh := [deposit for deposit in held.deposits if deposit.step is None]:
                for deposit in fresh:
                    deposit.call.open.difference_update(group)
                    if clearing is None:
                        self._use(deposit.call)
                    elif not deposit.call.used:
                        deposit.call.cleared += group
                self.tell(Dropped(group, fresh, clearing))

    def on_read(self, event: events.Read) -> None:
        snapshot = self._readings.setdefault(event.reading, {})
        for held, group in self.groups(event.parameters).items():
            if isinstance(snapshot, dict):
                snapshot.update(dict.fromkeys(group, held))
            for deposit in held.deposits:
                self._use(deposit.call)

    def _use(self, call: Call) -> None:
        if not call.used:
            call.used, call.cleared = True, []
            self.tell(Used(call))

    def _inherited(self, target: events.Parameter, ingredients: events.Ingredients) -> list[Deposit]:
        """An old deposit that lives on in a running average has been applied on purpose."""
        now = self.held.get(target, EMPTY).deposits
        found: dict[Deposit, None] = {}
        for reading, sources in ingredients:
            snapshot = self._readings.get(reading, {})
            source = sources[0] if len(sources) == 1 and sources[0] is not target else None
            if isinstance(snapshot, Call):
                wanted = set(sources)
                shares = [
                    s for s in snapshot.flow.shares if s.state in ARRIVING and not wanted.isdisjoint(s.parameters)
                ]
                found.update({Deposit(snapshot, share, source=source): None for share in shares})
                self._use(snapshot)
                continue
            for held in dict.fromkeys(snapshot.get(parameter, EMPTY) for parameter in sources):
                for deposit in held.deposits:
                    step = deposit.step if deposit in now else None
                    found[deposit._replace(step=step, source=source or deposit.source)] = None
        return list(found)

    def on_assigned(self, event: events.Assigned) -> None:
        target, inherited = event.parameter, self._inherited(event.parameter, event.ingredients)
        old = self.held.get(target, EMPTY)
        if not event.adds and (lost := [d for d in old.deposits if d.step is None and d not in inherited]):
            for deposit in lost:
                deposit.call.open.discard(target)
                self._use(deposit.call)
            self.tell(Dropped([target], lost, None))
        self.held[target] = self._with(old if event.adds else EMPTY if inherited else UNKNOWN, inherited)

    def on_step(self, event: events.Step) -> None:
        for held, group in self.groups(event.parameters).items():
            self._apply(event, group, held, held.deposits)

    def on_hand_update(self, event: events.HandUpdate) -> None:
        parameter = event.parameter
        if parameter.owners:  # such as SAM's move to a point nearby
            return
        parameter.is_input = False
        self._apply(event, [parameter], self.held.get(parameter, EMPTY), self._inherited(parameter, event.ingredients))

    def _apply(
        self, step: events.Step | events.HandUpdate, group: list[events.Parameter], held: Held, used: Sequence[Deposit]
    ) -> None:
        for deposit in used:
            call = deposit.call
            call.open.difference_update(group)
            self._use(call)
            if isinstance(step, events.Step):
                call.applied_by.setdefault(step.optimizer, step)
        # Gradient that no deposit explains was there before the block, unless it is a zero that a clear left.
        unknown = held.unknown or (held is EMPTY and group[0] not in self.held and isinstance(step, events.Step))
        self.tell(Applied(step, group, used, unknown))
        if held.deposits:
            marked = tuple(d._replace(step=step) if d.step is None and d in used else d for d in held.deposits)
            self.held.update(dict.fromkeys(group, Held(marked, held.unknown)))

    def _with(self, held: Held, new: Sequence[Deposit]) -> Held:
        """A later deposit from the same line stands for the earlier, so that accumulation takes no memory."""
        deposits = (*held.deposits, *new)
        if len(deposits) > 1:
            latest = {_kind(deposit): deposit for deposit in deposits}
            deposits = tuple(sorted(latest.values(), key=lambda deposit: deposit.call.serial))
        if len(deposits) > MOST_DEPOSITS:
            self.tell(_MANY_DEPOSITS)
            return Held(deposits[-MOST_DEPOSITS:], unknown=True)
        return Held(deposits, held.unknown)


def _kind(deposit: Deposit) -> object:
    terms = tuple((term.name, term.stack) for term in deposit.share.terms)
    return deposit.call.stack, terms, deposit.share.state, deposit.step is None, deposit.source
