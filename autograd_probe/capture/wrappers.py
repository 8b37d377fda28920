"""Where the probe steps into torch for the length of a block. Each wrapper is inert once no recorder is active."""

from __future__ import annotations

import contextlib
import sys
import threading
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.compiler import is_compiling
from torch.nn.modules import module as module_hooks
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from autograd_probe.capture import internals, sites
from autograd_probe.capture.forward import modules
from autograd_probe.capture.patches import Function, Patches

if TYPE_CHECKING:
    from autograd_probe.capture.recorder import Recorder

active: list[Recorder | None] = [None]


def current() -> Recorder | None:
    return active[0]


def recording() -> Recorder | None:
    if is_compiling():
        return None
    recorder = None if internals.compile_context() else active[0]
    return recorder if recorder is not None and recorder.recording and not recorder.thread.paused else None


def for_any_block(patches: Patches) -> None:
    for owner, name in internals.ENGINES:
        patches.wrap(owner, name, _engine)
    # Torch is looping over these hooks when steps= runs out, so they have to stay until the block ends.
    patches.hook(register_optimizer_step_pre_hook(_before_step))
    patches.hook(register_optimizer_step_post_hook(_after_step))
    patches.wrap(torch.autograd.profiler.record_function, "__exit__", _leave_region)
    patches.wrap(torch.amp.GradScaler, "step", _scaler_step)


def for_recording(patches: Patches) -> None:
    patches.wrap(nn.Module, "__call__", _call_module)
    patches.wrap(internals.FUNCTION_CLASS, "apply", _apply_function, classmethod)
    patches.wrap(Optimizer, "zero_grad", _zero_grad)
    patches.wrap(nn.Module, "zero_grad", _zero_grad)
    patches.wrap(Optimizer, "add_param_group", _add_param_group)
    patches.wrap(nn.Parameter, "__new__", _rewrap, staticmethod)
    patches.wrap(type(torch.autograd.Variable), "__call__", _rewrap)
    patches.wrap(torch.inference_mode, "__enter__", _enter_inference)
    patches.wrap(torch.inference_mode, "__exit__", _leave_inference)
    patches.wrap(saved_tensors_hooks, "__enter__", _enter_hooks)
    patches.wrap(saved_tensors_hooks, "__exit__", _leave_hooks)
    patches.wrap(threading.Thread, "_bootstrap_inner", _run_thread)
    patches.hook(module_hooks.register_module_module_registration_hook(_attach))
    patches.hook(module_hooks.register_module_parameter_registration_hook(_attach))


def _engine(original: Function) -> Function:
    def run_backward(*args: Any, **kwargs: Any) -> Any:
        run = None
        try:
            if not is_compiling() and (recorder := active[0]) is not None and not recorder.thread.paused:
                if run := recorder.backward.open(sys._getframe(1), args, kwargs):
                    recorder.backward.prepare(run)
            results = original(*args, **kwargs)
        except BaseException as error:
            if run and recorder:
                recorder.backward.close(run, None, error)
            sites.hide_own_frames(error)
            raise
        if run and recorder:
            recorder.backward.close(run, results, None)
        return results

    return run_backward


def _call_module(original: Function) -> Function:
    return modules.call_module(original, active)


def _apply_function(_: object) -> Function:
    def apply(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        recorder = recording()
        call = recorder.modules.enter_function(cls, sys._getframe(1), args) if recorder else None
        try:
            result = internals.own_apply(cls)(*args, **kwargs)
        except BaseException as error:
            if recorder and call:
                recorder.modules.leave_function(call, None, error)
            sites.hide_own_frames(error)
            raise
        if recorder and call:
            recorder.modules.leave_function(call, result, None)
        return result

    return apply


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if is_compiling() or (recorder := active[0]) is None or not recorder.counting:
        return None
    return recorder.steps.before_step(optimizer, args, kwargs)


def _after_step(*_: object) -> None:
    if not is_compiling() and (recorder := active[0]) is not None:
        recorder.steps.after_step(True)


def _leave_region(original: Function) -> Function:
    """A step that raises runs no hook afterwards, but it does leave its region of the profiler."""

    def leave(region: object, kind: object, *details: object) -> Any:
        result = original(region, kind, *details)
        if kind is not None and not is_compiling() and (recorder := active[0]) is not None:
            if internals.is_step_region(region, sys._getframe(1)):
                recorder.steps.after_step(False)
        return result

    return leave


def _scaler_step(original: Function) -> Function:
    def step(scaler: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        recorder = None if is_compiling() else active[0]
        if recorder is None or not scaler.is_enabled():
            return original(scaler, optimizer, *args, **kwargs)
        steps = recorder.steps.steps_of(optimizer)
        recorder.thread.scaler = scaler
        try:
            result = original(scaler, optimizer, *args, **kwargs)
            recorder.steps.after_scaler_step(optimizer, steps, sys._getframe(1))
        except BaseException as error:
            sites.hide_own_frames(error)
            raise
        finally:
            recorder.thread.scaler = None
        return result

    return step


def _zero_grad(original: Function) -> Function:
    def zero_grad(self: Any, *args: Any, **kwargs: Any) -> Any:
        recorder = recording()
        before = recorder.clearing.before_clearing(self, sys._getframe(1)) if recorder else None
        done = False
        try:
            result = original(self, *args, **kwargs)
            done = True
        finally:
            if recorder and before:
                recorder.clearing.after_clearing(self, before, sys._getframe(1), done)
        return result

    return zero_grad


def _add_param_group(original: Function) -> Function:
    def add_param_group(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        if recorder := recording():
            recorder.optimizers.note_built(self, sys._getframe(1))
        try:
            return original(self, *args, **kwargs)
        except BaseException as error:
            sites.hide_own_frames(error)
            raise

    return add_param_group


def _rewrap(original: Function) -> Function:
    """No mode sees `nn.Parameter(t)` or `Variable(t)`."""

    def rewrap(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        result = original(cls, *args, **kwargs)
        source = args[0] if args else kwargs.get("data")
        if isinstance(source, Tensor) and (recorder := recording()):
            recorder.attributes.note_rewrapped(source, result, cls.__name__, sys._getframe(1))
        return result

    return rewrap


def _enter_inference(original: Function) -> Function:
    def enter(self: Any) -> Any:
        if recorder := recording():
            recorder.attributes.enter_inference(self, sys._getframe(1))
        return original(self)

    return enter


def _leave_inference(original: Function) -> Function:
    def leave(self: Any, *details: object) -> Any:
        result = original(self, *details)
        if recorder := recording():
            recorder.attributes.leave_inference(self)
        return result

    return leave


def _enter_hooks(original: Function) -> Function:
    def enter(self: Any) -> Any:
        recorder = recording()
        chained = recorder.saved.enter_hooks(self, sys._getframe(1)) if recorder else None
        if chained is None:
            return original(self)
        theirs, self.pack_hook = self.pack_hook, chained
        try:
            return original(self)
        except BaseException:
            assert recorder
            recorder.saved.leave_hooks(self)
            raise
        finally:
            self.pack_hook = theirs

    return enter


def _leave_hooks(original: Function) -> Function:
    def leave(self: Any, *details: object) -> Any:
        result = original(self, *details)  # first, so that no interrupt in the probe can come before it
        if not is_compiling() and (recorder := active[0]) is not None:
            recorder.saved.leave_hooks(self)
        return result

    return leave


def _run_thread(original: Function) -> Function:
    def bootstrap(thread: threading.Thread) -> Any:
        if (recorder := recording()) is not None:
            with contextlib.suppress(Exception):
                recorder.arm_this_thread()
        del recorder  # the thread may outlive the block
        return original(thread)

    return bootstrap


def _attach(parent: nn.Module, key: str, member: nn.Module | Tensor | None) -> None:
    if member is not None and (recorder := recording()):
        recorder.attributes.note_attached(parent, key, member, sys._getframe(1))


for _hook in (_before_step, _after_step, _attach, recording, current):
    internals.hide_from_compiler(_hook.__code__, callees_too=True)
