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
        self._followers: dict[events.Parameter, events.Optimizer] = {}  # overwritten from what that one owns
        self._models: dict[tuple[events.Module, events.Optimizer], events.Step] = {}  # the latest that came back

    def trained_models(self) -> list[tuple[events.Module, events.Optimizer]]:
        """Return each outermost module of which an optimizer trains some part through a copy."""
        return list(self._models)

    def copied_parameters(self) -> dict[events.Parameter, events.Step]:
        """Return the parameters of those models that take their values from a copy, with or without a gradient."""
        pairs = self._followers.items()
        steps = {each: self._models.get((each.module.root, owner)) for each, owner in pairs if each.module}
        return {parameter: step for parameter, step in steps.items() if step is not None}

    def never_written_back(self) -> dict[events.Parameter, events.Optimizer]:
        """Return the parameters whose gradient a step has applied to a bare copy, from which nothing came back."""
        found = {}
        for copy, (step, taken) in self._stepped.items():
            if copy.module is None:
                originals = set().union(*taken.values()) - self._followers.keys()
                found.update({parameter: step.optimizer for parameter in originals if parameter.module})
        return found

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
        for source in event.sources:
            if source.owners:
                self._followers[parameter] = source.owners[-1]
        for step, taken in filter(None, map(self._stepped.get, event.sources)):
            readings = [reading for reading, sources in taken.items() if parameter in sources]
            for reading in readings:
                taken[reading].remove(parameter)
            if readings:
                if parameter.module:
                    self._models[parameter.module.root, step.optimizer] = step
                return step, [(reading, [parameter]) for reading in readings]
        return None
