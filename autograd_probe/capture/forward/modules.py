"""Calls of modules and custom Functions: which one is running, and those whose inside no mode sees."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from autograd_probe import events
from autograd_probe.capture import internals, sites
from autograd_probe.capture.forward.functions import Kind
from autograd_probe.capture.guard import Part, guarded
from autograd_probe.capture.internals import grad_fn_of
from autograd_probe.capture.naming import variables
from autograd_probe.capture.naming.names import KnownModule
from autograd_probe.capture.naming.trees import parameters_of
from autograd_probe.capture.records import OP, Op, next_serial
from autograd_probe.capture.tensors import tensors_within
from autograd_probe.source.lines import Origin, Stack

if TYPE_CHECKING:
    from autograd_probe.capture.forward.operations import Call

# The thread's base, running module and record before the call; the call as an operation; the mode's depth; the record
Entered = tuple[Stack | None, nn.Module | None, events.Module | None, "Call | None", int | None, KnownModule | None]


class Modules(Part):
    any_passing = False

    def enter(self, module: nn.Module, frame: FrameType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Entered | Op:
        """What `leave` needs. For the usual call of a plain layer, that is just its record."""
        recorder, thread = self.recorder, self.thread
        base, running, record = thread.base, thread.running, thread.module
        call = depth = None
        try:
            stack = sites.stack_at(frame, base)
            known = recorder.names.modules.get(id(module))
            if known is not None and known.module() is not module:
                known = None
            if known is None or record is None:
                with internals.unobserved():
                    known = self._enter_outermost(module, known, stack)
            if known is not None:
                if (kind := known.kind) is not None:
                    arguments = internals.arguments_of_layer(module, args[0]) if len(args) == 1 and not kwargs else None
                    # The mode is off already inside a step, or a torch function that has been seen.
                    if arguments and not _is_traced() and (depth := internals.remove_mode(recorder.mode)) is not None:
                        if op := recorder.layers.start_usual(kind, stack, known.record, arguments):
                            return op
                        call = recorder.layers.start(kind, stack, frame, arguments)
                elif known.is_opaque or (known.has_fast_path and not module.training):
                    with internals.unobserved():
                        call, depth = self._enter_unseen(module, known, stack, frame, (args, kwargs))
                elif known.is_ddp:
                    recorder.distributed.enter(module, known.record)
                thread.running, thread.module = module, known.record
            thread.base = stack
            return base, running, record, call, depth, known
        except BaseException as error:
            if depth is not None:
                internals.insert_mode(recorder.mode, depth)
            if not isinstance(error, Exception):
                raise
            recorder.fault(error)
            return base, running, record, None, None, None

    def _enter_outermost(self, module: nn.Module, known: KnownModule | None, stack: Stack) -> KnownModule | None:
        recorder = self.recorder
        if internals.transform_level() is not None or internals.compile_context():
            return known
        recorder.arm_this_thread()
        if known is None or known.record.root in recorder.names.provisional:
            known = recorder.names.module(module)
        if known is not None and recorder.names.unconfirmed:
            recorder.names.unconfirmed.discard(known.record.root)
        if known is not None and self.thread.module is None and self.thread.backward is None:
            recorder.emit(events.Forward(known.record, stack, next_serial()))
        return known

    def _enter_unseen(
        self, module: nn.Module, known: KnownModule, stack: Stack, frame: FrameType, arguments: object
    ) -> tuple[Call | None, int | None]:
        """Compiled code hides its operations, and a transformer takes its fast path only where there is no mode.

        Without the mode, code that was compiled before the block also stays valid.
        """
        inputs = [tensor for _, tensor in (*tensors_within(arguments), *parameters_of(module))]
        if not known.is_opaque and torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
            return None, None
        call = None
        if internals.transform_level() is None and self.recorder.is_watching():
            call = self.recorder.operations.start(Kind(known.record.type), stack, frame, tuple(inputs), {})
        return call, internals.remove_mode(self.recorder.mode)

    def leave(self, entered: Entered | Op, result: Any, error: BaseException | None) -> None:
        if isinstance(entered, Op):
            try:
                if error is None:
                    self.recorder.layers.finish_usual(entered, result)
            except Exception as fault:
                self.recorder.fault(fault)
            finally:
                internals.insert_mode(self.recorder.mode)
            return
        thread = self.thread
        base, running, record, call, depth, known = entered
        try:
            if call is not None:
                operations = self.recorder.operations
                if error is not None:
                    operations.fail(call, error)
                else:
                    operations.finish(
                        call, result if type(result) is Tensor else [t for _, t in tensors_within(result)]
                    )
            elif known is not None and known.is_ddp:
                self._leave_ddp(known, result, error)
        finally:
            thread.base, thread.running, thread.module = base, running, record
            if depth is not None:
                internals.insert_mode(self.recorder.mode, depth)

    @guarded
    def _leave_ddp(self, known: KnownModule, result: object, error: BaseException | None) -> None:
        assert self.thread.base is not None
        self.recorder.distributed.leave(known.module(), known.record, self.thread.base, result, error)

    def running(self) -> list[nn.Module]:
        """Every module whose call is in progress in this thread."""
        found = (variables.of_frame(frame).get("module") for frame in variables.frames((Origin.PROBE,)))
        return [module for module in found if isinstance(module, nn.Module)]

    @guarded
    def enter_function(self, function: type, frame: FrameType, args: tuple[Any, ...]) -> Call | None:
        if internals.transform_level() is not None or internals.tracing_state() or not self.recorder.is_watching():
            return None
        stack = sites.stack_at(frame, self.thread.base)
        call = self.recorder.operations.start(Kind(function.__name__), stack, frame, args, {})
        if call is not None:
            call.outer = self.thread.grad_off
            if torch.is_grad_enabled():
                self.thread.grad_off = (("function", stack),)
        return call

    @guarded
    def leave_function(self, call: Call, result: object, error: BaseException | None) -> None:
        self.thread.grad_off = call.outer
        if error is not None:
            self.recorder.operations.fail(call, error)
            return
        outputs = [tensor for _, tensor in tensors_within(result, 1) if tensor.requires_grad]
        inside = [trace for tensor in outputs if (trace := self.tensors.without_history(tensor))]
        # Its forward has been seen, writes included; only its node is new.
        call.versions = None
        if outputs:
            self.recorder.operations.record(call, outputs)
        for tensor in outputs:
            if grad_fn_of(tensor) is not None and (op := grad_fn_of(tensor).metadata.get(OP)):
                if call.kind.name in internals.PASSING_FUNCTIONS:
                    op.passed, self.any_passing = tuple(map(self.tensors.trace, call.inputs)), True
                for trace in inside:  # a reentrant checkpoint's parameters are not among its arguments
                    op.fed |= trace.fed
                    op.last = trace.last or op.last


def _is_traced() -> object:
    return internals.transform_level() is not None or internals.tracing_state() or internals.compile_context()


def call_module(original: Callable[..., Any], active: list[Any]) -> Callable[..., Any]:
    def __call__(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or (recorder := active[0]) is None or not recorder.recording or recorder.thread.paused:
            return original(module, *args, **kwargs)
        modules = recorder.modules
        entered = modules.enter(module, sys._getframe(1), args, kwargs)
        try:
            result = original(module, *args, **kwargs)
        except BaseException as error:
            modules.leave(entered, None, error)
            sites.hide_own_frames(error)
            raise
        modules.leave(entered, result, None)
        return result

    sites.boundary[0] = __call__.__code__
    internals.hide_from_compiler(__call__.__code__, callees_too=False)
    return __call__


for _entry in (Modules.enter, Modules.leave):
    internals.hide_from_compiler(_entry.__code__, callees_too=True)
