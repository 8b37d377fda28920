"""Optimizer steps, with their closures, and those that a gradient scaler skips."""

from __future__ import annotations

import itertools
import operator
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from autograd_probe import events
from autograd_probe.capture import internals, sites
from autograd_probe.capture.backward.deposits import grad_of
from autograd_probe.capture.guard import Part, guarded, in_bulk
from autograd_probe.capture.records import Leaf, next_serial
from autograd_probe.source.lines import Stack


@dataclass(eq=False)
class Step:
    """A step in progress."""

    optimizer: Optimizer
    stack: Stack
    nested: bool  # inside another step, and not in its closure
    depth: int | None = None  # where the mode was
    in_closure: bool = False
    announced: int = 0
    moving: list[Tensor] = field(default_factory=list)
    leaves: list[Leaf] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    fingerprints: list[object] = field(default_factory=list)


class Steps(Part):
    @guarded
    def before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        thread = self.thread
        nested = bool(thread.steps) and not thread.steps[-1].in_closure
        if not nested:
            self.recorder.tell_step(id(optimizer), False)
        step = Step(optimizer, sites.stack_at(_step_frame(), thread.base), nested)
        thread.steps += (step,)
        known = self.recorder.optimizers.known(optimizer)
        calls_its_parent_class = nested and thread.steps[-2].optimizer is optimizer
        if known.record and not calls_its_parent_class:
            known.record.is_inner = nested
        if nested:
            return None
        known.steps, known.version = known.steps + 1, None
        if not self.recorder.recording:
            return None
        step.depth = internals.remove_mode(self.recorder.mode)
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self.announce(step)
            return None
        if not type(optimizer).__module__.startswith("torch."):
            self._note_hidden_use(optimizer)
        watched = self._watched(step, closure)
        return ((args[0], watched, *args[2:]), kwargs) if len(args) > 1 else (args, {**kwargs, "closure": watched})

    def _note_hidden_use(self, optimizer: Optimizer) -> None:
        """A step such as SAM's uses the gradients that it finds, and then calls the closure for new ones."""
        gradients = self.recorder.gradients
        held = [
            record
            for record in self.recorder.optimizers.describe(optimizer)[0].parameters
            if record in gradients.holding
        ]
        self.recorder.emit(events.Read(held, gradients.reading))

    def _watched(self, step: Step, closure: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*args: Any, **kwargs: Any) -> Any:
            self._enter_closure(step)
            try:
                result = closure(*args, **kwargs)
            except BaseException as error:
                self._leave_closure(step, False)
                sites.hide_own_frames(error)
                raise
            self._leave_closure(step, True)
            return result

        internals.hide_from_compiler(watched.__code__, callees_too=False)
        return watched

    @guarded
    def _enter_closure(self, step: Step) -> None:
        self._log_writes(step)
        step.in_closure = True
        if step.depth is not None and self.recorder.recording:
            internals.insert_mode(self.recorder.mode, step.depth)

    @guarded
    def _leave_closure(self, step: Step, completed: bool) -> None:
        step.in_closure = False
        internals.remove_mode(self.recorder.mode)
        if completed and self.recorder.recording:
            self.announce(step)

    @in_bulk
    def announce(self, step: Step, scale: float | None = None) -> None:
        """Say what the optimizer finds in `.grad`."""
        recorder = self.recorder
        record, tensors, leaves = self.recorder.optimizers.describe(step.optimizer)
        recorder.backward.collect(tensors)
        grads = list(map(grad_of, tensors))
        recorder.gradients.reconcile(record.parameters, grads)
        parameters, waiting = record.parameters, []
        if any(map(operator.is_, grads, itertools.repeat(None))):
            entries = list(zip(parameters, tensors, leaves, grads, strict=True))
            waiting = [parameter for parameter, tensor, _, grad in entries if grad is None and tensor.requires_grad]
            present = [entry for entry in entries if entry[3] is not None]
            parameters, tensors, leaves = [e[0] for e in present], [e[1] for e in present], [e[2] for e in present]
        found_inf = vars(step.optimizer).get("found_inf")
        if scale is None and isinstance(found_inf, Tensor) and found_inf.item():
            scale = recorder.scaler_scale()
        skipped = scale is not None
        recorder.nan_gradients.check_gradients(parameters, grads, skipped)
        serial = next_serial()
        recorder.emit(events.Step(record, step.stack, serial, parameters, waiting, skipped, scale, step.announced > 0))
        step.announced += 1
        if not skipped:
            recorder.gradients.stepped.update(parameters)
            step.fingerprints = recorder.measure.before_step(tensors)
            step.leaves, step.versions, step.moving = leaves, internals.versions_of(tensors), tensors

    def _log_writes(self, step: Step) -> None:
        record = self.recorder.optimizers.known(step.optimizer).record
        if step.moving and record is not None:
            if not type(step.optimizer).__module__.startswith("torch."):  # it may have assigned to `.data`
                for leaf, tensor in zip(step.leaves, step.moving, strict=True):
                    self.tensors.move(leaf, tensor)
            after = internals.versions_of(step.moving)
            self.recorder.writes.log_step(step.leaves, step.versions, after, step.stack, record)
            self.recorder.measure.after_step(step, record)
        step.moving = []

    @guarded
    def after_step(self, completed: bool) -> None:
        thread = self.thread
        if not thread.steps:  # the block was entered inside the step
            return
        step, thread.steps = thread.steps[-1], thread.steps[:-1]
        if step.nested:
            return
        try:
            if self.recorder.recording:
                if completed and not step.announced:
                    self.announce(step)
                self._log_writes(step)
        finally:
            if step.depth is not None and self.recorder.recording:
                internals.insert_mode(self.recorder.mode, step.depth)
        self.recorder.after_step(id(step.optimizer))

    @guarded
    def steps_of(self, optimizer: Optimizer) -> int:
        return self.recorder.optimizers.known(_innermost(optimizer)).steps

    @guarded
    def after_scaler_step(self, optimizer: Optimizer, steps_before: int | None, frame: FrameType) -> None:
        """A scaler that finds an overflow simply doesn't call the optimizer."""
        known = self.recorder.optimizers.known(optimizer := _innermost(optimizer))
        if known.steps == steps_before:
            known.steps += 1
            if self.recorder.recording:
                step = Step(optimizer, sites.stack_at(frame, self.thread.base), False)
                self.announce(step, self.recorder.scaler_scale())
            self.recorder.after_step(id(optimizer))


def _step_frame() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename != _OPTIMIZER_FILE:
        frame = frame.f_back
    return frame


def _innermost(optimizer: Optimizer) -> Optimizer:
    while isinstance(inner := vars(optimizer).get("optimizer") or vars(optimizer).get("_optimizer"), Optimizer):
        optimizer = inner
    return optimizer


_OPTIMIZER_FILE = Optimizer.profile_hook_step.__code__.co_filename
