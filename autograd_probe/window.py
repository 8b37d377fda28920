"""Which iterations `steps=` lets through. It counts steps itself, since the analysis sees only the recorded ones."""

from __future__ import annotations

import collections


class Window:
    def __init__(self, steps: range | None) -> None:
        self.steps = steps
        self.is_open = steps is None or 0 in steps
        self._iteration = 0
        self._taken: collections.Counter[int] = collections.Counter()  # by the optimizer's id

    @property
    def is_over(self) -> bool:
        return self.steps is not None and not self.is_open and self._iteration >= self.steps.stop

    def note_step(self, optimizer: int | None, is_done: bool, rounds_by_hand: int) -> None:
        """An iteration is over once every optimizer has had its turn, or one is about to have another."""
        taken = self._taken
        if optimizer is not None:
            taken[optimizer] += is_done
        self._iteration = max(taken.values(), default=rounds_by_hand)
        if self.steps is None or self._iteration in self.steps:
            self.is_open = True
        elif self.is_open:
            is_last = self._iteration > 1 and min(taken.values(), default=0) == self._iteration
            self.is_open = not (optimizer is None or (is_last if is_done else taken[optimizer] == self._iteration))

    def limits(self, recorded: int) -> list[str]:
        """For a report of so many iterations."""
        if self.steps and not recorded and 0 < self._iteration < self.steps.start:
            return [f"the block has had {self._iteration} iterations, and steps= starts at {self.steps.start}"]
        if self.steps is not None and self.is_over:
            return [f"only iterations {self.steps.start} to {self.steps.stop - 1} were recorded, as steps= asks"]
        return []
