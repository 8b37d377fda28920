"""Keeps the evidence of past backwards for as long as it may explain a NaN that an optimizer's step finds.

A `.grad` that holds a NaN keeps it while later backwards add to it, so only the first of them is evidence. A NaN can
also move, as in `a.grad = b.grad + c.grad`, so each `.grad` is traced to the leaves whose gradients went into it.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field

from autograd_probe import events
from autograd_probe.capture.checks.nan_origins import Evidence, Suspect, origin_of
from autograd_probe.capture.state.readout import is_finite

MOST_BACKWARDS = 256

Sources = frozenset[events.Parameter]  # the leaves whose gradients from one backward went into a `.grad`


@dataclass(eq=False)
class _Entry:
    """The evidence of one backward, and where its gradients have gone since."""

    evidence: Evidence
    reading: events.Reading  # the gradients as they stood after it
    held: dict[events.Parameter, Sources]  # for each `.grad` that holds some of them now
    # The same for each `.grad` that has been cleared, with the serial of the clearing. A copy may have been taken.
    released: dict[events.Parameter, tuple[int, Sources]] = field(default_factory=dict)

    def sources_of(self, parameter: events.Parameter, reading: events.Reading) -> Sources:
        """Return what this backward had put into the parameter's gradient at the time of `reading`."""
        if reading.stack is None:  # a result of grad() holds its own backward and no other
            return frozenset([parameter]) if reading is self.reading else frozenset()
        if reading.serial < self.reading.serial:
            return frozenset()
        cleared_at, sources = self.released.get(parameter, (0, frozenset()))
        if reading.serial < cleared_at:
            return sources
        return self.held.get(parameter, frozenset())

    def spoiled_sources(self, targets: set[events.Parameter]) -> set[events.Parameter]:
        """Return the leaves whose gradient from this backward is not finite and went into a target's `.grad`."""
        sources = {source for target in targets for source in self.held.get(target, ())}
        checks = self.evidence.leaves.values()
        return {source for source, check in checks if source in sources and not is_finite(check)}


class KeptEvidence:
    """The evidence of recent backwards, oldest first. It is used only once a device's answers are in."""

    def __init__(self) -> None:
        self._entries: list[_Entry] = []
        self.spoiled: set[events.Parameter] = set()  # their `.grad` is not finite
        self._untraced: set[events.Parameter] = set()  # their `.grad` holds a backward that is no longer kept
        self.has_overflowed = False  # evidence was dropped because of MOST_BACKWARDS

    def add(self, evidence: Evidence, reading: events.Reading, accumulates: bool) -> None:
        """Keep the evidence of a backward whose gradients are not all finite."""
        if accumulates:
            spoiled = {parameter for parameter, answer in evidence.leaves.values() if not is_finite(answer)}
            held = {parameter: frozenset([parameter]) for parameter in spoiled - self._untraced}
            if held:
                self._entries.append(_Entry(evidence, reading, held))
                self.spoiled |= spoiled
        else:
            self._entries.append(_Entry(evidence, reading, held={}))  # the results of grad() are in no `.grad` yet
        if len(self._entries) > MOST_BACKWARDS:
            self.has_overflowed = True
            oldest = self._entries.pop(0)
            self._untraced.update(oldest.held)

    def assign(self, target: events.Parameter, ingredients: events.Ingredients, adds: bool, serial: int) -> None:
        """Note that the target's `.grad`, or its value, was computed from other gradients.

        With `adds`, the result was added to what the target held before.
        """
        inherited: list[tuple[_Entry, list[Sources]]] = []
        for entry in self._entries:
            found = [entry.sources_of(source, reading) for reading, sources in ingredients for source in sources]
            inherited.append((entry, found))
        keeps_old = adds or any(target in sources for _, sources in ingredients)
        if not keeps_old:
            self.release([target], serial)
        for entry, found in inherited:
            if any(found):
                entry.held[target] = entry.held.get(target, frozenset()).union(*found)

    def release(self, parameters: Iterable[events.Parameter], serial: int) -> None:
        """Note that the parameters' gradients were cleared at that serial, or found to be finite."""
        if not self._entries and not self._untraced:
            return
        cleared = set(parameters)
        self.spoiled -= cleared
        self._untraced -= cleared
        for entry in self._entries:
            for parameter in cleared & entry.held.keys():
                entry.released[parameter] = (serial, entry.held.pop(parameter))

    def end_iteration(self) -> None:
        """Drop the evidence that no step will ask for.

        It stays for a gradient that is known to be spoiled, and for one on which a slower optimizer may still step.
        """
        for entry in self._entries:
            in_doubt = entry.held.keys() - self.spoiled
            self._untraced.update(parameter for parameter in in_doubt if not parameter.owners)
            entry.held = {target: sources for target, sources in entry.held.items() if target not in self._untraced}
        self._entries = [entry for entry in self._entries if entry.held]

    def origin_of(self, affected: Iterable[events.Parameter]) -> Suspect | None:
        """Return the operation whose backward first spoiled these parameters' gradients, if the evidence shows it."""
        unexplained = set(affected) - self._untraced
        for entry in self._entries:
            spoiled = entry.spoiled_sources(unexplained)
            if spoiled and is_finite(entry.evidence.seeds):
                return origin_of(entry.evidence, spoiled)
            # A backward that began with a spoiled gradient has no origin inside it, and later ones are no evidence.
            if spoiled and entry.evidence.passed_from:
                return self._origin_before(entry)
            unexplained = {target for target in unexplained if spoiled.isdisjoint(entry.held.get(target, ()))}
        return None

    def _origin_before(self, later: _Entry) -> Suspect | None:
        """Follow a spoiled gradient that was passed to `backward(gradient)` back through the stages before."""
        copies = set(later.evidence.passed_from)
        for entry in reversed(self._entries[: self._entries.index(later)]):
            spoiled = {
                copy for copy, check in entry.evidence.leaves.values() if copy in copies and not is_finite(check)
            }
            if spoiled and is_finite(entry.evidence.seeds):
                return origin_of(entry.evidence, spoiled)
            if spoiled:
                copies = set(entry.evidence.passed_from)
        return None
