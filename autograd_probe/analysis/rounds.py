"""Sorts the latest steps and updates by hand into their iterations. A device's news of one comes an iteration late."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Iterator
from dataclasses import dataclass

from autograd_probe import events
from autograd_probe.analysis.clock import Clock
from autograd_probe.analysis.timeline import Timeline

RECENT_ROUNDS = 16


@dataclass(eq=False, slots=True)
class Round:
    """The steps of one iteration, sampled or not."""

    iteration: int
    steps: list[events.Step]


class Rounds:
    def __init__(self, clock: Clock, timeline: Timeline) -> None:
        self._clock = clock
        self._timeline = timeline
        self._rounds = collections.deque([Round(-1, [])], maxlen=RECENT_ROUNDS)
        self._of_hand_update: weakref.WeakKeyDictionary[object, Round] = weakref.WeakKeyDictionary()
        self._counted = 0  # the clock's total at the latest update
        self._counted_in = 0  # the pass through the loop's body in which the clock got there

    def add_step(self, step: events.Step) -> None:
        total = self._clock.total
        if total != self._counted:
            self._follow_clock(step.optimizer)
        elif self._rounds[-1].iteration != total and self._comes_early(step):
            self._rounds.append(Round(total, []))
        self._rounds[-1].steps.append(step)

    def add_hand_update(self, update: events.HandUpdate) -> None:
        if self._clock.total != self._counted:
            self._follow_clock(None)
        self._of_hand_update[update] = self._rounds[-1]

    def _follow_clock(self, optimizer: events.Optimizer | None) -> None:
        """An early step may have opened the round. If it was this optimizer's, that has taken over from another."""
        self._counted = self._clock.total
        self._counted_in = self._timeline.index
        latest = self._rounds[-1]
        if latest.iteration != self._counted - 1 or any(step.optimizer is optimizer for step in latest.steps):
            self._rounds.append(Round(self._counted - 1, []))

    def _comes_early(self, step: events.Step) -> bool:
        """An optimizer that steps less often may do so before the step by which the clock counts the iteration."""
        is_rarer = self._clock.steps[step.optimizer] < self._clock.iterations
        return is_rarer and not step.again and self._timeline.index != self._counted_in

    def of(self, update: events.Step | events.HandUpdate) -> Round | None:
        """Return None if the update was not recorded, or is not recent."""
        for each in reversed(self._rounds):
            if any(step is update for step in reversed(each.steps)):
                return each
        return self._of_hand_update.get(update)

    def recent_steps(self) -> Iterator[events.Step]:
        """The latest comes first."""
        for each in reversed(self._rounds):
            yield from reversed(each.steps)
