"""Counts iterations: the steps of the optimizer that steps most often, or else the rounds of updates by hand."""

import collections

from autograd_probe import events


class Clock:
    def __init__(self, recorded: range | None = None) -> None:
        self._first, self._stride = (recorded.start, recorded.step) if recorded else (0, 1)
        self.steps: collections.Counter[events.Optimizer] = collections.Counter()
        self.skips: collections.Counter[events.Optimizer] = collections.Counter()
        self.latest: dict[events.Optimizer, int] = {}  # the serial of each one's latest step
        self.rounds = 0
        self._most = 0
        self._reached: dict[events.Optimizer, int] = {}
        self._round_is_open = False

    @property
    def iterations(self) -> int:
        """How many have ended, which is also the index of the current one among those that are recorded."""
        return self._most or self.rounds

    def number(self, offset: int = 0) -> int:
        """Of the current iteration or one near it, as the program counts."""
        return self.number_of(self.iterations + offset)

    def number_of(self, index: int) -> int:
        return self._first + index * self._stride

    def on_step(self, event: events.Step) -> None:
        self.latest[event.optimizer] = event.serial
        if not event.again:
            self.steps[event.optimizer] += 1
            self.skips[event.optimizer] += event.skipped
            # One that joins later, as in a second phase, goes on from where the others are.
            self._reached[event.optimizer] = self._reached.get(event.optimizer, max(self._most - 1, 0)) + 1
            self._most = max(self._most, self._reached[event.optimizer])

    def on_hand_update(self, event: events.HandUpdate) -> None:
        self.rounds += not self._round_is_open
        self._round_is_open = True

    def on_backward(self, event: events.Backward) -> None:
        self._round_is_open = False
