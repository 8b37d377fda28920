"""The one place that counts iterations. The report, `steps=` and capture's checks all go by it."""

import bisect
import collections

from autograd_probe import events

RECENT = 64  # iterations; a device's answers are never as late as that


class Clock:
    """An iteration is a step of the optimizer that steps most often, or without any, a round of updates by hand.

    It is counted as soon as its step is announced, which is before the rules hear of that step.
    """

    def __init__(self, recorded: range | None = None) -> None:
        self._numbers = recorded  # only its start and its step matter
        # Without a range: the index at which each stretch of recorded iterations began, and how many it had missed
        self._stretches = [(0, 0)]
        self.total = 0  # how many iterations have ended, recorded or not
        # All steps, recorded or not
        self.turns: dict[events.Optimizer, int] = {}  # for each optimizer, the iteration that its latest step ended
        self._by_steps = 0
        # The recorded ones
        self._recorded_by_steps = 0
        self.steps: collections.Counter[events.Optimizer] = collections.Counter()
        self.skips: collections.Counter[events.Optimizer] = collections.Counter()
        self.latest: dict[events.Optimizer, int] = {}  # the serial of each one's latest step
        self.rounds = 0  # of updates by hand
        self._round_is_open = False
        # The serials at which the latest iterations were counted
        self._step_ends: collections.deque[int] = collections.deque(maxlen=RECENT)
        self._round_ends: collections.deque[int] = collections.deque(maxlen=RECENT)

    @property
    def iterations(self) -> int:
        """How many recorded iterations have ended, which is also the index of the current one among those."""
        return self._recorded_by_steps or self.rounds

    def index_at(self, serial: int) -> int:
        """Return how many recorded iterations had ended when the event with that serial was over, if it is recent."""
        ends = self._step_ends if self._by_steps else self._round_ends
        return self.iterations - sum(end > serial for end in ends)

    def number_of(self, index: int) -> int:
        """Return the number that the program would give to the recorded iteration with that index."""
        if self._numbers:
            return self._numbers.start + index * self._numbers.step
        _, missed = self._stretches[bisect.bisect_right(self._stretches, index, key=lambda stretch: stretch[0]) - 1]
        return index + missed

    def stepped_since(self, serial: int, optimizer: events.Optimizer | None = None) -> bool:
        """Tell whether the optimizer, or else any, has stepped after the event with that serial."""
        if optimizer is None:
            return any(at > serial for at in self.latest.values())
        return optimizer in self.latest and self.latest[optimizer] > serial

    def note_waking(self) -> None:
        """The next iteration is recorded, after some that were not."""
        self._stretches.append((self.iterations, self.total - self.iterations))

    def count_step(self, optimizer: events.Optimizer) -> bool:
        """Count a step, and return whether it ends an iteration. A recorded one comes here through `on_step`."""
        # An optimizer that joins later, as in a second phase, goes on from where the others are.
        turn = self.turns.get(optimizer, max(self._by_steps - 1, 0)) + 1
        self.turns[optimizer] = turn
        if turn <= self._by_steps:
            return False
        self.total = self._by_steps = turn
        return True

    def on_step(self, event: events.Step) -> None:
        self.latest[event.optimizer] = event.serial
        if not event.again:
            self.steps[event.optimizer] += 1
            self.skips[event.optimizer] += event.skipped
            if self.count_step(event.optimizer):
                self._recorded_by_steps += 1
                self._step_ends.append(event.serial)

    def on_hand_update(self, event: events.HandUpdate) -> None:
        if not self._round_is_open:
            self.rounds += 1
            self.total = self._by_steps or self.rounds
            self._round_ends.append(event.serial)
        self._round_is_open = True

    def on_backward(self, event: events.Backward) -> None:
        self._round_is_open = False
