"""Keeps track of what is in each `.grad`, from the backward that put it there to the step or line that ends it.

A *deposit* is what one backward accumulates into one `.grad`. Parameters whose gradients have had the same history
share one `GradContents`, so most of the work is done once for the whole group, and not once for each parameter.
"""

from __future__ import annotations

import collections
import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from autograd_probe import events
from autograd_probe.analysis.clock import Clock
from autograd_probe.analysis.master_weights import MasterWeights
from autograd_probe.source.lines import Stack

MOST_DEPOSITS = 64  # from different lines, in one gradient
_MANY_DEPOSITS = events.Limit(
    f"only the latest {MOST_DEPOSITS} different backwards that add to one .grad are told apart"
)

# The states of a share in which backward writes to its parameters' .grad, if only zeros.
ARRIVING = ("reached", "maybe-zero", "weight-0")
# Those in which the graph has or may have a path to them, even if `inputs=` keeps backward from taking it.
CONNECTED = (*ARRIVING, "excluded", "unknown")

Update = events.Step | events.HandUpdate


@dataclass(eq=False)
class BackwardCall:
    """This is one call of backward() or grad(), together with any backwards that run inside it."""

    stack: Stack
    serial: int
    flow: events.Flow
    iteration: int
    accumulates: bool  # False for grad()
    used: bool = False  # some of its gradient was applied or read, or may have been
    pending: set[events.Parameter] = field(default_factory=set)  # where its gradient is neither applied nor cleared
    applied_by: dict[events.Optimizer, events.Step] = field(default_factory=dict)  # the first step of each
    cleared: list[events.Parameter] = field(default_factory=list)  # kept only while it is unused


class Deposit(NamedTuple):
    call: BackwardCall
    share: events.Share
    step: Update | None = None  # the one that has applied it; a deposit without one is fresh
    synced: bool | None = None  # whether DistributedDataParallel averaged it; None without DDP
    source: events.Parameter | None = None  # the parameter from whose gradient it was copied


@dataclass(eq=False)
class GradContents:
    """These are the deposits that make up a `.grad`. Parameters share the object, so it is never changed."""

    deposits: tuple[Deposit, ...] = ()
    unknown: bool = False  # it also holds gradient of unknown origin


EMPTY = GradContents()
UNKNOWN = GradContents(unknown=True)

# The gradients that the program read: the contents of each .grad at that time, or the call of grad() that made them.
_Snapshot = dict[events.Parameter, GradContents] | BackwardCall


# The ledger emits these events. Rules follow them in the same way as those from capture.


@dataclass(eq=False)
class Applied:
    """An update used these deposits. They are as it found them, so their `step` is an earlier one or None."""

    step: Update
    parameters: Sequence[events.Parameter]
    deposits: Sequence[Deposit]
    unknown: bool  # it also used gradient of unknown origin


@dataclass(eq=False)
class Dropped:
    """Deposits were cleared, or lost from view, before any step."""

    parameters: Sequence[events.Parameter]
    deposits: Sequence[Deposit]
    clearing: events.Cleared | None  # None if they were lost from view


@dataclass(eq=False)
class Used:
    """The gradient of this call has been used for the first time."""

    call: BackwardCall


class Ledger:
    def __init__(self, clock: Clock, emit: Callable[[object], None]) -> None:
        self.contents: dict[events.Parameter, GradContents] = {}
        self._clock = clock
        self._emit = emit
        self.masters = MasterWeights()
        self._calls: weakref.WeakKeyDictionary[events.Backward, BackwardCall] = weakref.WeakKeyDictionary()
        self._snapshots: weakref.WeakKeyDictionary[events.Reading, _Snapshot] = weakref.WeakKeyDictionary()

    def groups(self, parameters: Iterable[events.Parameter]) -> dict[GradContents, list[events.Parameter]]:
        """Group the parameters by the contents of their `.grad`."""
        parameters = list(parameters)
        # Usually there is only one group, and map() finds that out without a loop in Python.
        all_contents = list(map(self.contents.get, parameters, itertools.repeat(EMPTY)))
        if len(set(all_contents)) == 1:
            return {all_contents[0]: parameters}
        groups = collections.defaultdict(list)
        for parameter, contents in zip(parameters, all_contents, strict=True):
            groups[contents].append(parameter)
        return groups

    def all_groups(self) -> dict[GradContents, list[events.Parameter]]:
        return self.groups(self.contents)

    def on_backward(self, event: events.Backward) -> None:
        call = None
        if event.outer and event.accumulates:  # a reentrant checkpoint's backward is a part of the user's call
            call = self._calls.get(event.outer)
        if call is None:
            call = BackwardCall(event.stack, event.serial, event.flow, self._clock.iterations, event.accumulates)
        self._calls[event] = call
        if not event.accumulates:
            self._snapshots[event.reading] = call
        elif event.watched:  # a hook or retain_grad() may be the whole purpose of this backward
            self._mark_used(call)

    def on_deposited(self, event: events.Deposited) -> None:
        call = self._calls.get(event.backward)
        if call is None:  # it began before recording did
            return
        call.pending.update(event.parameters)
        deposit = Deposit(call, event.share, synced=event.synced)
        for contents, group in self.groups(event.parameters).items():
            self.contents.update(dict.fromkeys(group, self._added(contents, [deposit])))

    def on_cleared(self, event: events.Cleared) -> None:
        self._drop(event.parameters, event if event.stack else None)

    def on_forgotten(self, event: events.Forgotten) -> None:
        self._drop(event.parameters, None)
        self.contents.update(dict.fromkeys(event.parameters, UNKNOWN))

    def _drop(self, parameters: Sequence[events.Parameter], clearing: events.Cleared | None) -> None:
        self.masters.note_cleared(parameters)
        for contents, group in self.groups(parameters).items():
            self.contents.update(dict.fromkeys(group, EMPTY))
            fresh = [deposit for deposit in contents.deposits if deposit.step is None]
            if not fresh:
                continue
            for deposit in fresh:
                deposit.call.pending.difference_update(group)
                if clearing is None:  # what became of it was not seen, so it must not count as wasted
                    self._mark_used(deposit.call)
                elif not deposit.call.used:
                    deposit.call.cleared += group
            self._emit(Dropped(group, fresh, clearing))

    def on_read(self, event: events.Read) -> None:
        snapshot = self._snapshots.setdefault(event.reading, {})
        for contents, group in self.groups(event.parameters).items():
            if isinstance(snapshot, dict):
                snapshot.update(dict.fromkeys(group, contents))
            for deposit in contents.deposits:
                self._mark_used(deposit.call)

    def _mark_used(self, call: BackwardCall) -> None:
        if not call.used:
            call.used = True
            call.cleared = []
            self._emit(Used(call))

    def on_assigned(self, event: events.Assigned) -> None:
        parameter = event.parameter
        self.masters.note_assigned(event)
        inherited = self._inherited(parameter, event.ingredients)
        contents = self.contents.get(parameter, EMPTY)
        if not event.adds:
            lost = [deposit for deposit in contents.deposits if deposit.step is None and deposit not in inherited]
            if lost:
                for deposit in lost:
                    deposit.call.pending.discard(parameter)
                    self._mark_used(deposit.call)
                self._emit(Dropped([parameter], lost, None))
            contents = EMPTY if inherited else UNKNOWN
        self.contents[parameter] = self._added(contents, inherited)

    def _inherited(self, target: events.Parameter, ingredients: events.Ingredients) -> list[Deposit]:
        """Return the deposits that reach `target` through a value that the program computed from gradients."""
        current = self.contents.get(target, EMPTY).deposits
        inherited: dict[Deposit, None] = {}
        for reading, sources in ingredients:
            if _is_foreign_piece(target, sources):
                continue
            snapshot = self._snapshots.get(reading, {})
            source = None
            if len(sources) == 1 and sources[0] is not target and not _is_larger(target, sources[0]):
                source = sources[0]
            if isinstance(snapshot, BackwardCall):
                wanted = set(sources)
                for share in snapshot.flow.shares:
                    if share.state in ARRIVING and not wanted.isdisjoint(share.parameters):
                        inherited[Deposit(snapshot, share, source=source)] = None
                self._mark_used(snapshot)
                continue
            for contents in dict.fromkeys(snapshot.get(parameter, EMPTY) for parameter in sources):
                for deposit in contents.deposits:
                    # An old deposit that lives on in a running average is applied again on purpose, so it is fresh.
                    step = deposit.step if deposit in current else None
                    inherited[deposit._replace(step=step, source=source or deposit.source)] = None
        return list(inherited)

    def on_step(self, event: events.Step) -> None:
        for contents, group in self.groups(event.parameters).items():
            self._apply(event, group, contents, contents.deposits)
        if event.elsewhere:
            for contents, group in self.groups(event.elsewhere).items():
                self._apply(event, group, contents, contents.deposits)
        self.masters.note_step(event)

    def on_overwritten(self, event: events.Overwritten) -> None:
        """If the new value comes from a master copy, the copy's step has applied the parameter's own gradient."""
        found = self.masters.step_behind(event)
        if found is not None:
            step, ingredients = found
            parameter = event.parameter
            contents = self.contents.get(parameter, EMPTY)
            self._apply(step, [parameter], contents, self._inherited(parameter, ingredients))

    def on_hand_update(self, event: events.HandUpdate) -> None:
        parameter = event.parameter
        if parameter.owners:  # its optimizer trains it, and this is something else, such as SAM's move nearby
            return
        parameter.is_input = False
        contents = self.contents.get(parameter, EMPTY)
        self._apply(event, [parameter], contents, self._inherited(parameter, event.ingredients))

    def _apply(
        self, step: Update, group: list[events.Parameter], contents: GradContents, applied: Sequence[Deposit]
    ) -> None:
        for deposit in applied:
            call = deposit.call
            call.pending.difference_update(group)
            self._mark_used(call)
            if isinstance(step, events.Step):
                call.applied_by.setdefault(step.optimizer, step)
        # A gradient that the ledger has never seen, not even being cleared, was there before the block.
        predates_block = contents is EMPTY and group[0] not in self.contents and isinstance(step, events.Step)
        self._emit(Applied(step, group, applied, contents.unknown or predates_block))
        if contents.deposits:
            # A step leaves .grad as it is, so the deposits stay. The mark shows if a later step uses them again.
            marked = []
            for deposit in contents.deposits:
                if deposit.step is None and deposit in applied:
                    deposit = deposit._replace(step=step)
                marked.append(deposit)
            self.contents.update(dict.fromkeys(group, GradContents(tuple(marked), contents.unknown)))

    def _added(self, contents: GradContents, new: Sequence[Deposit]) -> GradContents:
        """A later deposit stands for an earlier one like it, so that gradient accumulation takes no memory here."""
        deposits = (*contents.deposits, *new)
        if len(deposits) > 1:
            latest = {_likeness(deposit): deposit for deposit in deposits}
            deposits = tuple(sorted(latest.values(), key=lambda deposit: deposit.call.serial))
        if len(deposits) > MOST_DEPOSITS:
            self._emit(_MANY_DEPOSITS)
            return GradContents(deposits[-MOST_DEPOSITS:], unknown=True)
        return GradContents(deposits, contents.unknown)


def _is_larger(one: events.Parameter, other: events.Parameter) -> bool:
    """A flat tensor takes the gradients of many parameters, and is not the copy of any single one."""
    return math.prod(one.shape) > math.prod(other.shape)


def _is_foreign_piece(target: events.Parameter, sources: Sequence[events.Parameter]) -> bool:
    """Whether a layer gets its piece of flattened gradients that lack its own, as an unused layer does."""
    if target.module is None or len({source.shape for source in sources}) < 2:
        return False
    return not all(_is_larger(target, source) for source in sources)


def _likeness(deposit: Deposit) -> object:
    terms = tuple((term.name, term.stack) for term in deposit.share.terms)
    return deposit.call.stack, terms, deposit.share.state, deposit.step is None, deposit.source
