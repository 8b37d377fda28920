"""Holds what is known so far about the user's program. Rules and tables both read it."""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping, Sequence

from autograd_probe import events
from autograd_probe.analysis.clips import Clips
from autograd_probe.analysis.clock import Clock
from autograd_probe.analysis.digests import Digests
from autograd_probe.analysis.gaps import Gaps
from autograd_probe.analysis.history import History
from autograd_probe.analysis.ledger import Ledger
from autograd_probe.analysis.losses import Losses
from autograd_probe.analysis.memory import Memory
from autograd_probe.analysis.timeline import Timeline
from autograd_probe.analysis.wording import summary
from autograd_probe.analysis.zeros import Zeros

# What `expect=` says that a loss is to train. Each item is a name, or a function that returns parameters.
Target = Sequence[str | Callable[[], list[events.Parameter]]]


class Program:
    """The program's modules and optimizers are kept here, beside the records of what it did with them.

    Here and in the rest of analysis, a dict whose values are None serves as a set that keeps its order.
    """

    def __init__(self, expect: Mapping[str, Target], steps: range | None, emit: Callable[[object], None]) -> None:
        self.expect = expect
        self._steps = steps
        self.clock = Clock(steps)
        self.gaps = Gaps(self.clock)
        self.ledger = Ledger(self.clock, emit)
        self.losses = Losses(self.ledger)
        self.zeros = Zeros()
        self.clips = Clips(self.clock)
        self.timeline = Timeline()
        self.history = History(self.clock, self.losses, self.timeline)
        self.modules: dict[events.Module, None] = {}  # only the outermost
        self.optimizers: dict[events.Optimizer, None] = {}
        self.memory = Memory()
        self.digests = Digests()
        self.limits: dict[str, None] = {}  # what was dropped or could not be seen

    def on_introduced(self, event: events.Introduced) -> None:
        if isinstance(event.subject, events.Module):
            self.modules[event.subject] = None
        else:
            self.optimizers[event.subject] = None

    def on_forward(self, event: events.Forward) -> None:
        self.modules[event.module.root] = None

    def on_step(self, event: events.Step) -> None:
        self.optimizers[event.optimizer] = None

    def on_digest(self, event: events.Digest) -> None:
        self.digests.add(event)

    def on_limit(self, event: events.Limit) -> None:
        self.limits[event.text] = None

    def on_fault(self, event: events.Fault) -> None:
        self.limits["the probe itself failed, so any cell may be missing"] = None

    def note_failure(self, failure: events.Failure) -> None:
        """Record that torch raised. No `Interrupted` tells of it in a forward, or in an iteration outside steps=."""
        self.gaps.on_interrupted(events.Interrupted("an error"))
        if failure.interrupted:
            self.losses.note_interrupted(failure.interrupted)

    @property
    def has_failed(self) -> bool:
        """Whether an exception came so early that what has not happened proves nothing."""
        return self.gaps.lacks_whole_iteration

    def current_iteration(self) -> int | None:
        """Return the number of the iteration that is running. It goes on after its first step, as a GAN's does."""
        clock = self.clock
        if clock.total - 1 in clock.turns.values():  # another optimizer is yet to have its turn
            return clock.total - 1
        if self._steps is not None and clock.total >= self._steps.stop:  # the clock stops there
            return None
        is_recorded = clock.number_of(clock.iterations - 1) == clock.total - 1  # or else the timeline has missed it
        if is_recorded and self.timeline.index < clock.iterations:
            return clock.total - 1
        return clock.total

    def not_followed_for(self, term: events.Term) -> set[events.Parameter]:
        """Return the parameters of which it is unknown whether the term, or any part of it, reaches them."""
        return {*self.gaps.not_followed, *self.losses.unknown_for(term)}

    def table_limits(self) -> list[str]:
        """Return the limits that may have hidden a cell or a finding."""
        return [*self.gaps.sentences(), *self.limits, *self.losses.limits, *self.zeros.sentences()]

    def name_of(self, optimizer: events.Optimizer) -> str:
        """Return the name by which messages and tables call the optimizer."""
        return self.qualified_names().get(optimizer, optimizer.name)

    def step_of(self, optimizer: events.Optimizer) -> str:
        return f"{self.name_of(optimizer)}.step()"

    def qualified_names(self) -> dict[events.Optimizer, str]:
        """Return names such as `opt@encoder` for the optimizers that share a name but own different parameters."""
        by_name = collections.defaultdict(list)
        for optimizer in self.optimizers:
            by_name[optimizer.name].append(optimizer)
        names = {}
        for name, namesakes in by_name.items():
            if len(namesakes) > 1 and len({frozenset(each.parameters) for each in namesakes}) > 1:
                for optimizer in namesakes:
                    names[optimizer] = f"{name}@{summary(optimizer.parameters)}"
        return names
