"""Follows what becomes of the gradients that each line clips, to tell whether that line ever bounds a step."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from autograd_probe import events
from autograd_probe.analysis.clock import Clock
from autograd_probe.source.lines import Stack

MOST_LINES = 256


class Miss(NamedTuple):
    """A step that a clip was to bound, and did not."""

    kind: str  # spent, empty, values, early, overtaken, late, scaled, elsewhere, zeroed or negative
    clip: events.Clipped
    step: events.Step
    parameters: Sequence[events.Parameter]  # those that the step applied unclipped
    backward: events.Backward | None  # the latest before the step
    unscaled: events.Unscaled | None = None


@dataclass(eq=False)
class ClipLine:
    """What is known of one call in the source, which may run once for each parameter."""

    latest: events.Clipped
    has_worked: bool = False  # a step has applied what it clipped, or the program has used that
    misses: dict[str, Miss] = field(default_factory=dict)  # the latest of each kind
    # These are about its calls since the latest step of their parameters.
    given: set[events.Parameter] = field(default_factory=set)
    found_gradients: bool = False
    unscaled: events.Unscaled | None = None  # it came too late for a bound that doesn't allow for the scale


class Clips:
    """It hears of events only from the program's first clip on, and then first of the latest backward."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self.lines: dict[Stack, ClipLine] = {}
        self._bounded_by: dict[events.Parameter, ClipLine] = {}  # no backward has added to these gradients since
        self._zeroed: set[events.Parameter] = set()  # whatever is in their `.grad`, it is no gradient
        self._waiting: dict[ClipLine, None] = {}  # for a step of their parameters
        self._backward: events.Backward | None = None
        # For each clip since the latest backward, the first step after it that applied nothing clipped
        self._unclipped_after: dict[ClipLine, events.Step | None] = {}

    def on_clipped(self, event: events.Clipped) -> None:
        line = self.lines.get(event.stack)
        if line is None:
            if len(self.lines) >= MOST_LINES:
                return
            line = self.lines[event.stack] = ClipLine(event)
        line.latest = event
        found = event.found
        if self._zeroed:
            found = [parameter for parameter in found if parameter not in self._zeroed]
        self._bounded_by.update(dict.fromkeys(found, line))
        line.unscaled = None
        if line.has_worked and event.lack != "spent":
            return
        line.given.update(event.parameters)
        line.found_gradients = bool(found)
        self._waiting[line] = None
        self._unclipped_after[line] = None

    def on_backward(self, backward: events.Backward) -> None:
        if backward.outer:
            return
        since = self._backward.serial if self._backward else -1
        for line, step in self._unclipped_after.items():
            given = line.latest.parameters
            owners = (owner for each in given for owner in each.owners)
            if step and given and not any(self._clock.stepped_since(since, owner) for owner in owners):
                line.misses["elsewhere"] = Miss("elsewhere", line.latest, step, step.parameters, self._backward)
        self._unclipped_after.clear()
        self._backward = backward

    def on_deposited(self, event: events.Deposited) -> None:
        self._unbind(event.parameters)
        self._zeroed.difference_update(event.parameters)

    def on_cleared(self, event: events.Cleared) -> None:
        self._unbind(event.parameters)
        self._zeroed.update(event.parameters)

    # A gradient may get a value unseen or by hand. Noise or an average over ranks leaves a clip its effect.

    def on_forgotten(self, event: events.Forgotten) -> None:
        self._zeroed.difference_update(event.parameters)

    def on_assigned(self, event: events.Assigned) -> None:
        for _, parameters in event.ingredients:
            self._note_use(parameter for parameter in parameters if parameter is not event.parameter)
        self._zeroed.discard(event.parameter)

    def on_hand_update(self, event: events.HandUpdate) -> None:
        for _, parameters in event.ingredients:
            self._note_use(parameters)

    def on_read(self, event: events.Read) -> None:
        self._note_use(event.parameters)

    def _note_use(self, parameters: Iterable[events.Parameter]) -> None:
        """The program has used these gradients itself, as it does where it adds up clipped ones for each sample."""
        if self._bounded_by:
            for line in self._lines_that_bound(parameters):
                line.has_worked |= not line.latest.were_applied

    def on_unscaled(self, event: events.Unscaled) -> None:
        for line in self._lines_that_bound(event.parameters):
            if not _allows_for_scale(line.latest.bound, event):
                line.unscaled = event

    def on_step(self, step: events.Step) -> None:
        bounding = self._lines_that_bound(step.parameters)
        if step.skipped:
            self._waiting.clear()
            self._unclipped_after.clear()
            return
        for line in bounding:
            harm = _harm_of(line)
            if harm:
                harmed = [parameter for parameter in step.parameters if self._bounded_by.get(parameter) is line]
                line.misses[harm] = Miss(harm, line.latest, step, harmed, self._backward, line.unscaled)
            else:
                line.has_worked = True
        if not step.parameters:
            return
        for line in list(self._waiting):
            self._judge(line, step, is_clipped=bool(bounding))
        for line, earlier in self._unclipped_after.items():
            if earlier is None and not bounding:
                self._unclipped_after[line] = step

    def _judge(self, line: ClipLine, step: events.Step, is_clipped: bool) -> None:
        """`is_clipped` says that some line has clipped some of the step's gradients."""
        clip = line.latest
        own = [parameter for parameter in step.parameters if clip.lack or parameter in line.given]
        if not own:
            return
        del self._waiting[line]
        line.given.clear()
        unclipped = [parameter for parameter in own if parameter not in self._bounded_by]
        if clip.lack == "spent":
            has_missed = bool(unclipped)
        elif clip.lack:
            has_missed = not is_clipped
        else:
            has_missed = len(unclipped) == len(own)
        kind = clip.lack or _kind_of_misplacement(line)
        if has_missed and kind:
            line.misses[kind] = Miss(kind, clip, step, unclipped, self._backward)

    def _lines_that_bound(self, parameters: Iterable[events.Parameter]) -> list[ClipLine]:
        return list(filter(None, dict.fromkeys(map(self._bounded_by.get, parameters))))

    def _unbind(self, parameters: Sequence[events.Parameter]) -> None:
        for parameter in self._bounded_by.keys() & parameters:
            del self._bounded_by[parameter]


def _harm_of(line: ClipLine) -> str:
    """Many trainers take a bound of 0 or -1 to mean no clipping. Torch takes it as it is."""
    if line.unscaled:
        return "scaled"
    if line.latest.bound == 0:
        return "zeroed"
    return "negative" if line.latest.bound < 0 else ""


def _kind_of_misplacement(line: ClipLine) -> str:
    """Return nothing if it is unknown whether a step had applied the gradients that the clip found."""
    if not line.found_gradients:
        return "early"
    if line.latest.were_applied:
        return "late"
    return "" if line.latest.follows_gap else "overtaken"


def _allows_for_scale(bound: float, unscaled: events.Unscaled) -> bool:
    """Tell whether the bound may have been multiplied by the scale, which is likelier if the program knows that."""
    if math.isnan(bound) or not unscaled.scale > 1:
        return True
    smallest_sensible = 1e-3 if unscaled.is_known_to_program else 0.1
    return bound / unscaled.scale >= smallest_sensible
