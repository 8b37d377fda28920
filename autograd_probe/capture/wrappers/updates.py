"""Wraps what happens to gradients after the backward: clipping, unscaling, the step and clearing."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from autograd_probe.capture.hooks.clipping import read_call
from autograd_probe.capture.hooks.trampolines import trampoline
from autograd_probe.capture.internals.code import is_step_wrapper
from autograd_probe.capture.internals.compilers import compile_context, hide_from_compiler
from autograd_probe.capture.state import sites
from autograd_probe.capture.state.own_frames import calling_frame, hide_own_frames
from autograd_probe.capture.wrappers.active import hooks_if_recording, hooks_in_block
from autograd_probe.capture.wrappers.patches import Function


def before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    hooks = hooks_in_block()
    if hooks is None or not hooks.context.is_counting:
        return None
    return hooks.steps.before_step(optimizer, args, kwargs)


def after_step(*_: object) -> None:
    hooks = hooks_in_block()
    if hooks:
        hooks.steps.after_step(is_completed=True)


def announce_writes(original: Function) -> Function:
    """Compiled code raises the versions of the tensors that it is about to write to, as a compiled step does."""

    def increment_version(tensors: Iterable[Tensor]) -> Any:
        try:
            hooks = hooks_in_block()
            if hooks and hooks.context.is_counting and not compile_context():
                tensors = list(tensors)  # they may come from a generator
                hooks.clearing.compiled_steps.before_writes(tensors, calling_frame())
            return original(tensors)
        except BaseException as error:
            hide_own_frames(error)
            raise

    return increment_version


def leave_region(original: Function) -> Function:
    """A step that raises runs no hook afterwards, but it does leave its region of the profiler."""

    def leave(region: object, error_type: object, *details: object) -> Any:
        result = original(region, error_type, *details)
        if error_type is not None:
            hooks = hooks_in_block()
            if hooks and is_step_wrapper(calling_frame()):
                hooks.refusals.exhaustion.explain(sys.exception(), None)
                hooks.steps.after_step(is_completed=False)
        return result

    return leave


def scaler_step(original: Function) -> Function:
    def step(scaler: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        hooks = hooks_in_block()
        try:
            if hooks is None or not scaler.is_enabled():
                return original(scaler, optimizer, *args, **kwargs)
            steps_before = hooks.steps.steps_of(optimizer)
            hooks.context.thread.scaler = scaler
            hooks.clipping.before_scaler_step(scaler, optimizer, calling_frame())
            result = original(scaler, optimizer, *args, **kwargs)
            hooks.steps.after_scaler_step(optimizer, steps_before, calling_frame())
            hooks.scalers.note_call(scaler, "step", optimizer, calling_frame())
            return result
        except BaseException as error:
            if hooks:
                hooks.scalers.explain(error, scaler, "step", optimizer, calling_frame())
            hide_own_frames(error)
            raise
        finally:
            if hooks:
                hooks.context.thread.scaler = None

    return step


def scaler_method(original: Function) -> Function:
    """This is for `unscale_` and `update`. Where `step` calls the first, the call is a part of that step."""
    method = original.__name__

    def call(scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
        hooks = hooks_in_block() if scaler.is_enabled() else None
        optimizer = next(iter((*args, *kwargs.values())), None) if method == "unscale_" else None
        if hooks and isinstance(optimizer, Optimizer):
            hooks.clipping.before_unscaling(scaler, optimizer, calling_frame())
        if hooks and hooks.context.thread.scaler is scaler:
            hooks = None
        try:
            result = original(scaler, *args, **kwargs)
        except BaseException as error:
            if hooks:
                hooks.scalers.explain(error, scaler, method, optimizer, calling_frame())
            hide_own_frames(error)
            raise
        if hooks:
            hooks.scalers.note_call(scaler, method, optimizer, calling_frame())
        return result

    return call


def get_scale(original: Function) -> Function:
    def get_scale(scaler: Any) -> Any:
        hooks = hooks_if_recording()
        if hooks:
            hooks.clipping.was_scale_asked = True
        return original(scaler)

    return get_scale


def zero_grad(original: Function) -> Function:
    def zero_grad(self: Any, *args: Any, **kwargs: Any) -> Any:
        hooks = hooks_if_recording()
        before = None
        try:
            if hooks:
                before = hooks.clearing.before_clearing(self, calling_frame())
            result = original(self, *args, **kwargs)
            if hooks and before:
                hooks.clearing.after_clearing(self, before, calling_frame(), is_completed=True)
            return result
        except BaseException as error:
            if hooks and before:
                hooks.clearing.after_clearing(self, before, calling_frame(), is_completed=False)
            hide_own_frames(error)
            raise

    return zero_grad


def clip(original: Function) -> Function:
    name = original.__name__.lstrip("_")

    def call_original(*args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs)  # torch's warning counts two frames up from there, and finds the trampoline

    def clip(*args: Any, **kwargs: Any) -> Any:
        hooks = hooks_if_recording()
        before = None
        try:
            if hooks is None or hooks.context.thread.is_clipping:
                return original(*args, **kwargs)
            frame = calling_frame()
            frame = frame.f_back or frame  # the first is torch's `no_grad` wrapper
            call = read_call(args, kwargs)
            before = hooks.clipping.before_clip(call, name, frame)
            return trampoline(frame, sites.line_of(frame))(call_original, call.args, call.kwargs)
        except BaseException as error:
            hide_own_frames(error)
            raise
        finally:
            if hooks and before:
                hooks.clipping.after_clip(before, name)

    hide_from_compiler(call_original.__code__, callees_too=False)
    return clip


for _hook in (before_step, after_step):
    hide_from_compiler(_hook.__code__, callees_too=True)
