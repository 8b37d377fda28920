"""The backwards whose results may explain a NaN that a step finds.

A `.grad` that holds a NaN keeps it while later backwards add to it, so only the first of them is evidence.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from autograd_probe import events
from autograd_probe.capture.nan import finite
from autograd_probe.capture.nan.origins import Suspect, Watch, origin_of

MOST_WATCHES = 256


@dataclass(eq=False)
class _Entry:
    watch: Watch
    reached: set[events.Parameter]  # those that it may have been the first to spoil
    held: set[events.Parameter]  # ...and whose `.grad` still holds it
    is_old: bool = False  # its iteration has ended


class Watches:
    def __init__(self) -> None:
        self._entries: list[_Entry] = []
        self.spoiled: set[events.Parameter] = set()  # known without asking the device
        self.untraced: set[events.Parameter] = set()  # their `.grad` holds a backward that is no longer kept
        self.has_overflowed = False

    def add(self, watch: Watch) -> None:
        doubtful = {parameter for parameter, check in watch.leaves.values() if check is not True}
        if reached := doubtful - self.untraced:
            self._entries.append(_Entry(watch, reached, set(reached)))
            self.spoiled.update(parameter for parameter, check in watch.leaves.values() if check is False)
        if len(self._entries) > MOST_WATCHES:
            self.has_overflowed = True
            self.untraced |= self._entries.pop(0).held

    def release(self, parameters: Iterable[events.Parameter]) -> None:
        """Their gradients have been cleared, or found to be finite."""
        if self._entries or self.untraced:
            released = set(parameters)
            for kept in (self.spoiled, self.untraced, *(entry.held for entry in self._entries)):
                kept -= released
            self._entries = [entry for entry in self._entries if entry.held or not entry.is_old]

    def end_iteration(self) -> None:
        """A slower optimizer may still step on its gradients."""
        for entry in self._entries:
            self.untraced.update(parameter for parameter in entry.held - self.spoiled if not parameter.owners)
            entry.reached = entry.held = entry.held - self.untraced
            entry.is_old = True
        self._entries = [entry for entry in self._entries if entry.held]

    def origin_of(self, affected: Iterable[events.Parameter]) -> Suspect | None:
        """A backward that was cleared comes second: the program may have copied its gradients back."""
        wanted = set(affected) - self.untraced
        turns = [(entry.watch, entry.held) for entry in self._entries]
        turns += [(entry.watch, entry.reached) for entry in self._entries]
        for watch, parameters in turns:
            checks = dict(watch.leaves.values())
            bad = {parameter for parameter in wanted & parameters if not finite.read(checks[parameter])}
            if bad and finite.read(watch.seeds):
                return origin_of(watch, bad)
            wanted -= bad
        return None
