"""Records the order of forwards, backwards, steps and clears in an iteration. Iterations that look alike are merged."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from autograd_probe import events, report_data
from autograd_probe.analysis.sites import site
from autograd_probe.analysis.wording import listed, loss_of
from autograd_probe.source.lines import Stack
from autograd_probe.words import byte_size

MOST_MOMENTS = 200  # in one iteration
MOST_PATTERNS = 12

# The kinds of action that can play each role in an error.
_KINDS_FOR_ROLE = {
    "saved": ("forward",),
    "write": ("step",),
    "freed": ("backward", "grad"),
    "raised": ("backward", "grad"),
}


class Action(NamedTuple):
    """An action is what a line does. It is equal from one iteration to the next."""

    kind: str  # forward, backward, grad, clear, step, skip or write
    subject: events.Module | events.Optimizer | str
    stack: Stack | None
    detail: str = ""


class Mark(NamedTuple):
    """A mark says which moment played a role in an error: the latest one up to `serial` that fits the role."""

    role: str
    serial: int
    action: Action | None = None  # given where the timeline has no such moment, so that one must be added
    detail: str = ""  # for the backward that raised


@dataclass(eq=False)
class _Moment:
    """A moment is one entry of the timeline."""

    action: Action
    serial: int
    repeats: int = 1
    role: str = ""


@dataclass(eq=False)
class _Iteration:
    moments: list[_Moment] = field(default_factory=list)
    first: int = 0  # its index
    count: int = 1  # how many iterations had its pattern

    def pattern(self) -> tuple[tuple[Action, int], ...]:
        return tuple([(moment.action, moment.repeats) for moment in self.moments])


class Timeline:
    def __init__(self) -> None:
        self.limits: dict[str, None] = {}
        self._by_pattern: dict[tuple[tuple[Action, int], ...], _Iteration] = {}
        self._current = _Iteration()
        self._previous = _Iteration()
        self._seen: set[tuple[str, object, Stack | None]] = set()  # the current iteration's actions, without details
        self._has_stepped = False
        self._serial = 0
        self._saved_bytes: dict[Stack, int] = {}  # for each backward's line

    @property
    def index(self) -> int:
        """How many recorded passes through the loop's body came before the current one."""
        return self._current.first

    def on_forward(self, event: events.Forward) -> None:
        self._add(Action("forward", event.module, event.stack), event.serial)

    def on_backward(self, event: events.Backward) -> None:
        if event.outer is None:
            kind = "backward" if event.accumulates else "grad"
            verb = "retains" if event.retains else "frees"
            models = listed([model.name for model in event.flow.models], most=4) or "the graph"
            self._add(Action(kind, loss_of(event), event.stack, f"{verb} {models}"), event.serial)

    def on_saved_memory(self, event: events.SavedMemory) -> None:
        if event.storages:
            self._saved_bytes[event.backward.stack] = sum(storage.bytes for storage in event.storages)

    def on_cleared(self, event: events.Cleared) -> None:
        if event.stack is None:
            return
        subject: events.Module | events.Optimizer | str = event.subject or ""
        if not subject and event.parameters:
            subject = _model_of(event.parameters[0])
        self._add(Action("clear", subject, event.stack))

    def on_step(self, event: events.Step) -> None:
        kind = "skip" if event.skipped else "step"
        self._add(Action(kind, event.optimizer, event.stack), event.serial)

    def on_hand_update(self, event: events.HandUpdate) -> None:
        self._add(Action("write", _model_of(event.parameter), event.stack, "by hand"), event.serial)

    def _add(self, action: Action, serial: int = 0) -> None:
        self._serial = serial or self._serial  # a clear has none of its own
        moments = self._current.moments
        if moments and moments[-1].action == action:
            if action.kind not in ("clear", "write"):  # a loop over the parameters counts as one of these
                moments[-1].repeats += 1
            return
        # An iteration begins where something happens again after a step, so that it reads as the loop's body does.
        without_detail = action[:3]
        if self._has_stepped and without_detail in self._seen and not self._steps_on_new_gradient(action):
            self._end_iteration()
        self._seen.add(without_detail)
        if action.kind in ("step", "skip", "write"):
            self._has_stepped = True
        if len(self._current.moments) < MOST_MOMENTS:
            self._current.moments.append(_Moment(action, self._serial))
        else:
            self.limits[f"the timeline shows only the first {MOST_MOMENTS} events of an iteration"] = None

    def _steps_on_new_gradient(self, action: Action) -> bool:
        """A step belongs with the backward just before it, even if the same line has stepped already."""
        return action.kind in ("step", "skip") and self._current.moments[-1].action.kind == "backward"

    def _end_iteration(self) -> None:
        ended = self._current
        pattern = ended.pattern()
        known = self._by_pattern.get(pattern)
        if known is not None:
            known.count += 1
        elif len(self._by_pattern) < MOST_PATTERNS:
            self._by_pattern[pattern] = ended
        else:
            self.limits[f"the timeline shows only the first {MOST_PATTERNS} kinds of iteration"] = None
        self._previous = ended
        self._current = _Iteration(first=ended.first + 1)
        self._seen = set()
        self._has_stepped = False

    def mark(self, marks: Sequence[Mark]) -> None:
        """Show in the current iteration which moments led to an error."""
        moments = self._current.moments
        if moments and min(mark.serial for mark in marks) < moments[0].serial:  # it began in the previous iteration
            moments[:0] = [dataclasses.replace(moment) for moment in self._previous.moments]
        for role, serial, action, detail in marks:
            earlier = [moment for moment in moments if moment.serial <= serial]
            if action is not None:
                position = moments.index(earlier[-1]) + 1 if earlier else 0
                moments.insert(position, _Moment(action, serial, role=role))
                continue
            fitting = [moment for moment in earlier if moment.action.kind in _KINDS_FOR_ROLE[role]]
            if fitting:
                moment = fitting[-1]
                moment.role = moment.role or role
                if moment.role == "raised":  # it did not get as far as freeing or retaining the graph
                    moment.action = moment.action._replace(detail=detail)

    def iterations(self, name_of: Callable[[events.Optimizer], str]) -> list[report_data.Iteration]:
        """Return one iteration for each pattern. The current one is included, though it may not have ended."""
        shown = {pattern: self._described(iteration, name_of) for pattern, iteration in self._by_pattern.items()}
        current = self._current
        has_error = any(moment.role for moment in current.moments)
        if current.pattern() in shown and not has_error:
            shown[current.pattern()].count += 1
        elif current.moments:
            return [*shown.values(), self._described(current, name_of)]
        return list(shown.values())

    def _described(self, iteration: _Iteration, name_of: Callable[[events.Optimizer], str]) -> report_data.Iteration:
        moments = []
        for moment in iteration.moments:
            kind, subject, stack, detail = moment.action
            if isinstance(subject, events.Optimizer):
                subject = name_of(subject)
            elif isinstance(subject, events.Module):
                subject = subject.name
            if kind in ("backward", "grad") and stack in self._saved_bytes:
                detail += f" ({byte_size(self._saved_bytes[stack])} of saved tensors)"
            moments.append(report_data.Moment(kind, subject, detail, site(stack), moment.repeats, moment.role))
        return report_data.Iteration(moments, iteration.first, iteration.count)


def _model_of(parameter: events.Parameter) -> events.Module | str:
    """Return the outermost module that holds the parameter, or its own name if none does."""
    return parameter.module.root if parameter.module else parameter.name
