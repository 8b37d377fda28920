"""The backwards whose results may explain a NaN that a step finds.

A `.grad` that holds a NaN keeps it while later backwards add to it, so only the first of them is evidence.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from autograd_probe import events
from autograd_probe.capture.nan import finite
from autograd_probe.capture.nan.origins import Suspect, Watch, origin_of
from autograd_probe.capture.records import next_serial

MOST_WATCHES = 256

Sources = frozenset[events.Parameter]  # the leaves whose gradients from one backward went into a `.grad`


@dataclass(eq=False)
class _Entry:
    watch: Watch
    reading: events.Reading
    held: dict[events.Parameter, Sources]  # for each `.grad` that holds some of it now
    released: dict[events.Parameter, tuple[int, Sources]] = field(default_factory=dict)  # ...or did until that serial

    def sources_of(self, parameter: events.Parameter, reading: events.Reading) -> Sources:
        """What it gave to the parameter's gradient, as that was read then."""
        if reading.stack is None:  # a result of grad()
            return frozenset([parameter] if reading is self.reading else [])
        until, sources = self.released.get(parameter, (0, frozenset()))
        if reading.serial < self.reading.serial:
            return frozenset()
        return sources if reading.serial < until else self.held.get(parameter, frozenset())


class Watches:
    def __init__(self) -> None:
        self._entries: list[_Entry] = []
        self.spoiled: set[events.Parameter] = set()  # known without asking the device
        self._untraced: set[events.Parameter] = set()  # their `.grad` holds a backward that is no longer kept
        self.has_overflowed = False

    def add(self, watch: Watch, reading: events.Reading, accumulates: bool) -> None:
        doubtful = {parameter for parameter, check in watch.leaves.values() if check is not True}
        if not accumulates:
            self._entries.append(_Entry(watch, reading, {}))
        elif held := {parameter: frozenset([parameter]) for parameter in doubtful - self._untraced}:
            self._entries.append(_Entry(watch, reading, held))
            self.spoiled.update(parameter for parameter, check in watch.leaves.values() if check is False)
        if len(self._entries) > MOST_WATCHES:
            self.has_overflowed = True
            self._untraced.update(self._entries.pop(0).held)

    def assign(self, target: events.Parameter, ingredients: events.Ingredients, adds: bool) -> None:
        """Its `.grad`, or its value, is computed from other gradients."""
        read = [(source, reading) for reading, sources in ingredients for source in sources] if self._entries else []
        inherited = [(entry, [entry.sources_of(*each) for each in read]) for entry in self._entries]
        if not adds and not any(target in sources for _, sources in ingredients):
            self.release([target])
        for entry, found in inherited:
            if any(found):
                entry.held[target] = entry.held.get(target, frozenset()).union(*found)

    def release(self, parameters: Iterable[events.Parameter]) -> None:
        """Their gradients have been cleared, or found to be finite."""
        if self._entries or self._untraced:
            gone, serial = set(parameters), next_serial()
            self.spoiled -= gone
            self._untraced -= gone
            for entry in self._entries:
                entry.released.update(
                    {parameter: (serial, entry.held.pop(parameter)) for parameter in gone & entry.held.keys()}
                )

    def end_iteration(self) -> None:
        """A slower optimizer may still step on its gradients."""
        for entry in self._entries:
            self._untraced.update(parameter for parameter in entry.held.keys() - self.spoiled if not parameter.owners)
            entry.held = {target: sources for target, sources in entry.held.items() if target not in self._untraced}
        self._entries = [entry for entry in self._entries if entry.held]

    def origin_of(self, affected: Iterable[events.Parameter]) -> Suspect | None:
        wanted = set(affected) - self._untraced
        for entry in self._entries:
            sources = {source for target in wanted for source in entry.held.get(target, ())}
            bad = {
                source for source, check in entry.watch.leaves.values() if source in sources and not finite.read(check)
            }
            if bad and finite.read(entry.watch.seeds):
                return origin_of(entry.watch, bad)
            wanted = {target for target in wanted if bad.isdisjoint(entry.held.get(target, ()))}
        return None
