"""The function mode, through which the probe sees each call of a torch function. This is the hot path."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from autograd_probe.capture.hooks.attributes import Attributes
from autograd_probe.capture.hooks.operations import Operations
from autograd_probe.capture.hooks.trampolines import caller_of, trampoline
from autograd_probe.capture.internals.code import allow_for_detour, function_called
from autograd_probe.capture.internals.compilers import hide_from_compiler, jit_tracing_state, transform_level
from autograd_probe.capture.internals.functions import KINDS, Kind, Role
from autograd_probe.capture.internals.modes import remove_mode
from autograd_probe.capture.internals.tensors import no_torch_function
from autograd_probe.capture.state.arguments import tensors_in
from autograd_probe.capture.state.own_frames import calling_frame, hide_own_frames
from autograd_probe.capture.state.part import Part, guarded
from autograd_probe.capture.state.readout import Readout
from autograd_probe.capture.state.running import RunningOp
from autograd_probe.capture.state.sites import stack_at
from autograd_probe.capture.tracking.inputs import Inputs
from autograd_probe.capture.tracking.repeats import LessonOp, Repeat
from autograd_probe.capture.tracking.writes import Writes
from autograd_probe.source.lines import Stack, TorchPart

Caller = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
_UPKEEP = Kind("", role=Role.SPECIAL)


class Mode(TorchFunctionMode):
    def __init__(self, calls: Calls) -> None:
        self.calls = calls

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if kwargs is None:
            kwargs = {}
        if is_compiling():
            return func(*args, **kwargs)
        call = None
        try:
            kind = KINDS[func]
            if kind is None:
                return func(*args, **kwargs)
            caller, call = self.calls.begin(kind, calling_frame(), args, kwargs)
            result = caller(func, args, kwargs)
            if call is not None:
                self.calls.finish(call, result)
        except BaseException as error:
            self.calls.fail(call, kwargs, error)
            hide_own_frames(error)
            raise
        return result


class Calls(Part):
    """Finds each call's line, and hands the call to the part that follows it. For speed it does without `guarded`."""

    inputs: Inputs
    operations: Operations
    attributes: Attributes
    readout: Readout
    writes: Writes

    def setup(self) -> None:
        self._is_upkeep: dict[Stack, bool] = {}

    def begin(
        self, kind: Kind, frame: FrameType, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Caller, RunningOp | Repeat | None]:
        """Return how to make the call, and what `finish` needs, which is None if the call is not recorded."""
        try:
            if self.context.backwards:
                self.context.join_backward()
            frame = caller_of(frame)
            stack = stack_at(frame, self.thread.module_call)
            caller = trampoline(frame, stack.line)
            if kwargs:
                allow_for_detour(kwargs)
            if not self.context.is_recording:
                self._leave_this_thread()
                return caller, None
            if transform_level() is not None or jit_tracing_state():
                return caller, None
            if self._is_upkeep.get(stack, True) and self._is_ignored(stack, kind):
                return caller, self._begin_upkeep(kind, stack, frame, args)
            with no_torch_function():
                if kind.is_repeatable and not is_grad_enabled():
                    return caller, self._begin_under_no_grad(kind, stack, frame, args, kwargs)
                call = RunningOp(kind, stack, frame, args)
                if kind.is_special:
                    return caller, self.attributes.before(call)
                self.inputs.note(call, kwargs)
                if self.readout.held_storages and call.inputs and (kind.is_inplace or kind.role is Role.ASSIGN):
                    self.readout.before_write(call.inputs[0])
                return caller, call
        except Exception as error:
            self.context.fault(error)
            return _call_directly, None

    def _begin_under_no_grad(
        self, kind: Kind, stack: Stack, frame: FrameType, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> RunningOp | Repeat:
        repeats = self.inputs.repeats
        signature = repeats.signature_of(kind, stack, args, kwargs)
        if signature is None:
            return self.inputs.note(RunningOp(kind, stack, frame, args), kwargs)
        latest = repeats.latest.get(stack)
        if latest is not None and latest.signature == signature:
            return latest
        lesson = LessonOp(kind, stack, frame, args)
        lesson.signature = signature
        return self.inputs.note(lesson, kwargs)

    def _is_ignored(self, stack: Stack, kind: Kind) -> bool:
        """Whether the call is torch's own upkeep: clipping, unscaling, sharding, or running a compiled graph."""
        if stack not in self._is_upkeep:
            parts = stack.line.code.torch_parts
            is_compiled = bool(parts) and stack.passes(TorchPart.COMPILED_RUNTIME)  # some backends run it as Python
            self._is_upkeep[stack] = is_compiled or TorchPart.GRADIENT_UPKEEP in parts
        return self._is_upkeep[stack] and kind.stem != "set_grad_enabled"

    def _begin_upkeep(self, kind: Kind, stack: Stack, frame: FrameType, args: tuple[Any, ...]) -> RunningOp | None:
        """Of such a call, only a write to a gradient that a graph has saved is followed."""
        if not kind.is_inplace or not self.context.was_any_grad_fetched:
            return None
        with no_torch_function():
            saved = self.writes.saved_gradients(tensors_in(args[:1]))
        if not saved:
            return None
        call = RunningOp(_UPKEEP, stack, frame, args)
        call.before = saved, function_called(stack) or kind.name
        return call

    def finish(self, call: RunningOp | Repeat, result: Any) -> None:
        try:
            with no_torch_function():
                if isinstance(call, Repeat):
                    self.inputs.repeats.repeat(call, result)
                elif not call.kind.is_special:
                    if type(result) is Tensor:
                        self.operations.record_one(call, result)
                    else:
                        self.operations.record(call, tensors_in((result,)))
                    if type(call) is LessonOp:
                        self.inputs.repeats.learn(call, result)
                elif call.kind is _UPKEEP:
                    saved, operation = call.before
                    self.writes.log_changed(saved, call.stack, operation)
                else:
                    self.attributes.after(call, result)
        except Exception as error:
            self.context.fault(error)

    @guarded
    def fail(self, call: RunningOp | Repeat | None, kwargs: dict[str, Any], error: BaseException) -> None:
        if isinstance(call, Repeat):
            call = None
        if call is not None and not call.kind.is_special:
            self.operations.fail(call, error)
        self.operations.refusals.after_call(call, kwargs, error)

    def _leave_this_thread(self) -> None:
        """Take the mode off a thread that has outlived the recording. No other thread can do that for it."""
        context = self.context
        if self.thread.backward is not None or context.backwards:
            return
        self.thread.has_mode = False

        # Torch puts a mode back when its handler returns, so the removal has to wait for the next Python event.
        def remove(frame: object, event: str, argument: object) -> None:
            if context.is_recording or remove_mode(context.mode) is not None:
                sys.setprofile(None)

        if sys.getprofile() is None:
            sys.setprofile(remove)


def _call_directly(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


for _around_the_call in (Mode.__torch_function__, _call_directly):
    hide_from_compiler(_around_the_call.__code__, callees_too=False)
for _own_work in (Calls.begin, Calls.finish, type(KINDS).__missing__):
    hide_from_compiler(_own_work.__code__, callees_too=True)
