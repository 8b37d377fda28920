"""Decides in which iterations values are read: often at first, and then ever more rarely."""

from __future__ import annotations

import bisect

from autograd_probe import events
from autograd_probe.capture.state.part import Part, guarded

ALWAYS = 3  # the first so many iterations are all sampled
LONGEST_GAP = 101  # a prime, so that the samples don't keep missing what a program does every few iterations
LONGEST_SUSPICION = 100  # iterations in a row for which a check may follow a suspect, before it goes by the schedule


def _early_samples() -> list[int]:
    """From iteration 20 on, each gap is a fifth of the run so far, until that is more than the longest."""
    samples = [*range(ALWAYS), 5, 9, 14, 20]
    while samples[-1] // 5 < LONGEST_GAP:
        samples.append(samples[-1] + samples[-1] // 5)
    return samples


_EARLY = _early_samples()


def next_sample(after: int) -> int:
    """Return the first sampled iteration after that one. This is the whole schedule."""
    if after < _EARLY[-1]:
        return _EARLY[bisect.bisect_right(_EARLY, after)]
    return after + LONGEST_GAP - (after - _EARLY[-1]) % LONGEST_GAP


class Turns:
    """Follows the schedule for one thing. A sample that it misses is made up for at its next turn."""

    def __init__(self) -> None:
        self._taken = 0
        self._latest = -1
        self._next = 0  # the sample after the latest
        self.asked = -1  # the latest iteration in which it had a turn

    def would_take(self, iteration: int) -> bool:
        return self._taken < ALWAYS or not self._latest < iteration < self._next

    def take(self, iteration: int) -> bool:
        """Return whether its turn in that iteration is sampled. The answer stays the same throughout the iteration."""
        self.asked = iteration
        if iteration == self._latest:
            return True
        if not self.would_take(iteration):
            return False
        self._taken += 1
        self._latest = iteration
        self._next = next_sample(iteration)
        return True


class Sampling(Part):
    """`Checks` keeps it up to date. A check with a suspicion may read values in other iterations too."""

    def setup(self) -> None:
        self.is_due = True  # values are read from now until the step that ends the iteration is over
        self.reads_losses = True  # the step that follows the forward in progress may be sampled
        self._given_up: int | None = None  # the iteration in which no more losses are read
        self.iteration = 0  # the number of the one in progress
        self._turns: dict[events.Optimizer | None, Turns] = {}

    def is_due_for(self, optimizer: events.Optimizer) -> bool:
        """Whether the step that is running is sampled.

        Checks of a step ask this, since `is_due` may never coincide with an optimizer that steps only now and then.
        """
        return self._take(optimizer, max(self._counted() - 1, 0))

    def follow_clock(self) -> None:
        """An iteration has ended, or a backward begins, perhaps after iterations that were not recorded."""
        self.iteration = self._counted()
        self.is_due = self._take(None, self.iteration)
        self.reads_losses = self._given_up != self.iteration and (self.is_due or self._is_other_optimizer_due())

    def give_up_losses(self) -> None:
        """Read no more losses in this iteration, which may never end."""
        self._given_up = self.iteration
        self.reads_losses = False

    def _is_other_optimizer_due(self) -> bool:
        """An iteration is counted at its first step, and other optimizers may still have a sampled turn in it."""
        counted = self.iteration - 1
        active = (turns for turns in self._turns.values() if counted - LONGEST_GAP <= turns.asked < counted)
        return any(turns.would_take(counted) for turns in active)

    def _take(self, subject: events.Optimizer | None, iteration: int) -> bool:
        turns = self._turns.get(subject)
        if turns is None:
            turns = self._turns[subject] = Turns()
        return turns.take(iteration)

    def _counted(self) -> int:
        """Of nested probes, the outermost that records sets the pace."""
        for sink in self.context.listeners():
            if sink.is_recording:
                return sink.iterations
        return self.iteration

    @guarded
    def start_over(self) -> None:
        """A new probe has come, whose first iterations are sampled too."""
        self._turns.clear()
        self._given_up = None
        self.is_due = self.reads_losses = True
