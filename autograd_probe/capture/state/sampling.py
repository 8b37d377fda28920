"""Decides in which iterations values are read: often at first, and then ever more rarely."""

from __future__ import annotations

import bisect
import collections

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
        self.gap = range(0)  # the iterations from its latest sample to its next, in which it takes none
        self.asked = -1  # the latest iteration in which it had a turn

    def take(self, iteration: int) -> bool:
        """Return whether its turn in that iteration is sampled. The answer stays the same throughout the iteration."""
        self.asked = iteration
        if iteration in self.gap:
            return False
        if iteration != self._latest:
            self._latest = iteration
            self._taken += 1
            if self._taken >= ALWAYS:
                self.gap = range(iteration + 1, next_sample(iteration))
        return True


class Sampling(Part):
    """`Checks` keeps it up to date. A check with a suspicion may read values in other iterations too."""

    def setup(self) -> None:
        self.is_due = True  # values are read from now until the step that ends the iteration is over
        self.reads_losses = True  # the step that follows the forward in progress may be sampled
        self._given_up: int | None = None  # the iteration in which no more losses are read
        self.iteration = 0  # the number of the one in progress
        self.rested_in: int | None = None  # the latest iteration with a backward that the sampled checks did not see
        self._of_iterations = Turns()
        self._of_optimizers: dict[events.Optimizer, Turns] = collections.defaultdict(Turns)

    def is_due_for(self, optimizer: events.Optimizer) -> bool:
        """Whether the step that is running is sampled. Checks find the answer in `Update.is_sampled`.

        Steps have their own turns, since `is_due` may never coincide with an optimizer that steps only now and then.
        """
        return self._of_optimizers[optimizer].take((self._counted() or 1) - 1)

    def follow_clock(self) -> None:
        """A backward begins, or the recording goes on after iterations that it has left out."""
        self.go_to(self._counted())

    def go_to(self, iteration: int) -> None:
        self.iteration = iteration
        self.is_due = self._of_iterations.take(iteration)
        self.reads_losses = self._given_up != iteration and (self.is_due or self._is_other_optimizer_due())

    def give_up_losses(self) -> None:
        """Read no more losses in this iteration, which may never end."""
        self._given_up = self.iteration
        self.reads_losses = False

    def _is_other_optimizer_due(self) -> bool:
        """An iteration is counted at its first step, and other optimizers may still have a sampled turn in it."""
        counted = self.iteration - 1
        for turns in self._of_optimizers.values():
            if counted - LONGEST_GAP <= turns.asked < counted and counted not in turns.gap:
                return True
        return False

    def _counted(self) -> int:
        """Of nested probes, the outermost that records sets the pace."""
        for sink in self.context.listeners():
            if sink.is_recording:
                return sink.iterations
        return self.iteration

    @guarded
    def start_over(self) -> None:
        """A new probe has come, whose first iterations are sampled too."""
        self._of_iterations = Turns()
        self._of_optimizers.clear()
        self._given_up = None
        self.is_due = self.reads_losses = True
