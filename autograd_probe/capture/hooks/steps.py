"""Follows calls of an optimizer's `step`, with their closures, and the steps that a GradScaler skips.

The mode is off inside a step, whose operations would only cost time, and on again inside its closure. It stays on
in the step of a wrapper, which copies gradients to master weights for another step inside it.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch.optim import Optimizer

from autograd_probe.capture.hooks.iterations import IterationEnds
from autograd_probe.capture.hooks.sleep import Sleep
from autograd_probe.capture.hooks.updates import Updates
from autograd_probe.capture.internals.code import is_step_wrapper
from autograd_probe.capture.internals.compilers import hide_from_compiler
from autograd_probe.capture.internals.modes import insert_mode, remove_mode
from autograd_probe.capture.naming.optimizers import Optimizers, unwrapped
from autograd_probe.capture.state.own_frames import hide_own_frames
from autograd_probe.capture.state.part import Part, guarded
from autograd_probe.capture.state.running import RunningStep
from autograd_probe.capture.state.sites import stack_at

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Steps(Part):
    optimizers: Optimizers
    updates: Updates
    iterations: IterationEnds
    sleep: Sleep

    @guarded
    def before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        """This is a step's pre-hook. If the step has a closure, it returns the arguments with that wrapped."""
        thread = self.thread
        outer = thread.steps[-1] if thread.steps else None
        is_nested = outer is not None and not outer.is_in_closure
        if not is_nested:
            self.iterations.before_step(optimizer)
        step = RunningStep(optimizer, stack_at(_step_frame(), thread.module_call), is_nested)
        thread.steps += (step,)
        known = self.optimizers.known(optimizer)
        calls_its_parent_class = is_nested and outer is not None and outer.optimizer is optimizer
        if known.record and not calls_its_parent_class:
            known.record.is_inner = is_nested
        if is_nested:
            return None
        known.steps += 1
        known.version = None
        if not self.context.is_recording:
            return None
        if outer is not None and outer.is_wrapper:  # this step stands for that one
            outer.is_announced = True
            if outer.optimizer is not optimizer:
                self.optimizers.record_of(outer.optimizer).is_inner = True
        is_positional = len(args) > 1
        closure = args[1] if is_positional else kwargs.get("closure")
        if not callable(closure) and self.updates.may_be_wrapper(optimizer):
            step.is_wrapper = step.is_in_closure = True  # all of it is followed, as a closure is
            return None
        step.mode_depth = remove_mode(self.context.mode)
        if not callable(closure):
            self.updates.announce(step)
            return None
        self.updates.note_use_before_closure(optimizer)
        followed = self._followed(step, closure)
        if is_positional:
            return (args[0], followed, *args[2:]), kwargs
        return args, {**kwargs, "closure": followed}

    def _followed(self, step: RunningStep, closure: Callable[..., Any]) -> Callable[..., Any]:
        def followed(*args: Any, **kwargs: Any) -> Any:
            self._enter_closure(step)
            try:
                result = closure(*args, **kwargs)
            except BaseException as error:
                self._leave_closure(step, is_completed=False)
                hide_own_frames(error)
                raise
            self._leave_closure(step, is_completed=True)
            return result

        hide_from_compiler(followed.__code__, callees_too=False)
        return followed

    @guarded
    def _enter_closure(self, step: RunningStep) -> None:
        self.updates.conclude(step)
        step.is_in_closure = True
        if step.mode_depth is not None and self.context.is_recording:
            insert_mode(self.context.mode, step.mode_depth)

    @guarded
    def _leave_closure(self, step: RunningStep, is_completed: bool) -> None:
        step.is_in_closure = False
        remove_mode(self.context.mode)
        if is_completed and self.context.is_recording:
            self.updates.announce(step)

    @guarded
    def after_step(self, is_completed: bool) -> None:
        thread = self.thread
        if not thread.steps:  # the block was entered inside the step
            return
        step = thread.steps[-1]
        thread.steps = thread.steps[:-1]
        if step.is_nested:
            return
        try:
            if self.context.is_recording:
                if is_completed and not step.is_announced:  # it never called its closure
                    self.updates.announce(step)
                self.updates.conclude(step, is_completed)
        finally:
            if step.mode_depth is not None and self.context.is_recording:
                insert_mode(self.context.mode, step.mode_depth)
        was_asleep = self.context.may_sleep and not self.context.is_recording
        self.iterations.after_step(step.optimizer)
        if was_asleep and is_completed:
            self.sleep.after_step(step)

    # A scaler that finds an overflow simply doesn't call the optimizer, so its count of steps stays as it was.

    @guarded
    def steps_of(self, optimizer: Optimizer) -> int:
        return self.optimizers.known(unwrapped(optimizer)).steps

    @guarded
    def after_scaler_step(self, optimizer: Optimizer, steps_before: int | None, frame: FrameType) -> None:
        optimizer = unwrapped(optimizer)
        if self.optimizers.known(optimizer).steps == steps_before:
            self.note_without_hooks(optimizer, frame, is_skipped=True)

    def note_without_hooks(self, optimizer: Optimizer, frame: FrameType, is_skipped: bool) -> None:
        """Count a step that ran no hooks, since it was skipped or compiled."""
        self.optimizers.known(optimizer).steps += 1
        if self.context.is_recording:
            self.updates.announce(RunningStep(optimizer, stack_at(frame, self.thread.module_call)), is_skipped)
        self.iterations.after_step(optimizer)


def _step_frame() -> FrameType:
    """Return the frame that called the hook."""
    frame = sys._getframe(1)
    while frame.f_back and not is_step_wrapper(frame):
        frame = frame.f_back
    return frame
