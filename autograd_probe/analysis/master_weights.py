"""Recognises a step that trains a parameter through a copy, as with float32 master weights or ZeRO's flat shards.

Three things have to be seen, in this order: the parameter's gradient goes into the copy's `.grad`, a step applies that,
and the parameter is overwritten from the copy. Names, shapes and the framework play no part.
"""

from __future__ import annotations

from collections.abc import Iterable

from autograd_probe import events

MOST_READINGS = 64

Taken = dict[events.Reading, set[events.Parameter]]  # whose gradients, and as of which backward


class MasterWeights:
    def __init__(self) -> None:
        self._taken: dict[events.Parameter, Taken] = {}  # what is in each copy's `.grad`
        self._stepped: dict[events.Parameter, tuple[events.Step, Taken]] = {}  # what has yet to come back

    def note_assigned(self, event: events.Assigned) -> None:
        copy = event.parameter
        if not event.adds:
            self._taken.pop(copy, None)
        for reading, sources in event.ingredients:
            if sources == [copy]:
                continue
            taken = self._taken.setdefault(copy, {})
            taken.setdefault(reading, set()).update(sources)
            if len(taken) > MOST_READINGS:
                del taken[next(iter(taken))]

    def note_cleared(self, parameters: Iterable[events.Parameter]) -> None:
        if self._taken:
            for copy in self._taken.keys() & parameters:
                del self._taken[copy]

    def note_step(self, step: events.Step) -> None:
        if self._taken:
            for copy in self._taken.keys() & step.parameters:
                self._stepped[copy] = step, {reading: set(sources) for reading, sources in self._taken[copy].items()}

    def step_behind(self, event: events.Overwritten) -> tuple[events.Step, events.Ingredients] | None:
        """Return the step that the write brings back, and the parameter's gradients that went into it."""
        parameter = event.parameter
        if parameter.owners or parameter.is_input:
            return None
        for step, taken in filter(None, map(self._stepped.get, event.sources)):
            readings = [reading for reading, sources in taken.items() if parameter in sources]
            for reading in readings:
                taken[reading].remove(parameter)
            if readings:
                return step, [(reading, [parameter]) for reading in readings]
        return None
