"""Keeps track of what the probe did not see, so that nothing is said to be absent where it was only out of sight."""

from __future__ import annotations

from autograd_probe import events
from autograd_probe.analysis.clock import Clock

# An optimizer or a loss may have its turn only every few iterations, and an exception may have come before the first.
_ITERATIONS_FOR_A_TURN = 10
_ONLY_ASLEEP = 'gradient came only in iterations that steps="auto" did not record; leave that option out to see them'


class Gaps:
    """The gaps are parameters or updates that capture could not follow, and steps that an exception cut short."""

    def __init__(self, clock: Clock) -> None:
        self.not_followed: dict[events.Parameter, str] = {}  # each with the reason
        self.stepped_elsewhere: dict[events.Parameter, str] = {}  # likewise; only their update was out of sight
        self._clock = clock
        self._stepped: set[events.Parameter] = set()  # with a gradient, in a recorded step
        self._stepped_unseen: set[events.Parameter] = set()  # only in others
        self._interruption: events.Interrupted | None = None  # the latest, unless the program has gone on since
        self._failed_backwards: dict[str, None] = {}  # the exceptions that they raised
        self._iterations_seen = 0
        self._is_whole_so_far = False  # no exception has come since the latest iteration ended
        self._whole_iterations = 0  # from one end of an iteration to the next, without an exception

    def on_not_followed(self, event: events.NotFollowed) -> None:
        self.not_followed.update(dict.fromkeys(event.parameters, event.reason))
        self._stepped_unseen.difference_update(event.parameters)

    def on_stepped_elsewhere(self, event: events.SteppedElsewhere) -> None:
        self.stepped_elsewhere.update(dict.fromkeys(event.parameters, event.reason))

    def on_step(self, event: events.Step) -> None:
        self._stepped.update(event.parameters)
        if self._stepped_unseen:
            for parameter in self._stepped_unseen & self._stepped:
                del self.not_followed[parameter]
            self._stepped_unseen -= self._stepped

    def on_unrecorded_step(self, event: events.UnrecordedStep) -> None:
        """A rare branch or expert may get gradient only in iterations that are not recorded."""
        unseen = set(event.step.parameters).difference(self._stepped, self.not_followed)
        self._stepped_unseen |= unseen
        self.not_followed.update(dict.fromkeys(unseen, _ONLY_ASLEEP))

    def on_interrupted(self, event: events.Interrupted) -> None:
        self._count_iterations()
        self._interruption = event
        self._is_whole_so_far = False
        if event.backward is not None:
            self._failed_backwards[event.exception] = None

    def on_backward(self, event: events.Backward) -> None:
        self._count_iterations()
        self._interruption = None

    def _count_iterations(self) -> None:
        """This need not run at the very end of an iteration, but only before the next backward or exception."""
        iterations = self._clock.iterations
        if iterations > self._iterations_seen:
            self._whole_iterations += self._is_whole_so_far
            self._iterations_seen = iterations
            self._is_whole_so_far = True

    @property
    def is_cut_short(self) -> bool:
        """Whether an exception ended the latest step."""
        return self._interruption is not None

    @property
    def lacks_whole_iteration(self) -> bool:
        """Whether an exception came before any iteration was seen in full, so that nothing can be called missing."""
        return self.is_cut_short and not self._whole_iterations

    def may_have_missed_turn(self, since: int = 0) -> bool:
        """Tell whether an exception may be why something that is known since that iteration has not had its turn."""
        if self._interruption is None:
            return False
        whole = min(self._whole_iterations, self._clock.iterations - since)
        if self._interruption.ends_block:
            return whole < _ITERATIONS_FOR_A_TURN
        return not whole

    def sentences(self) -> list[str]:
        """Say which exceptions limit the table. Parameters that were not followed have their reason in their cells."""
        ending = self._interruption
        if ending is not None and ending.ends_block:
            return [f"{ending.exception} ended the block, so the rest of its last step is missing"]
        return [f"a backward raised {name}, so that step was not seen in full" for name in self._failed_backwards]
