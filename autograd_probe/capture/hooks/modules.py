"""Follows calls of modules: which one is running, and those that are recorded as a single operation.

A plain layer such as nn.Linear is one, since that costs much less than the mode does. A compiled module is one, apart
from the graphs that it runs, since no mode sees inside it. The mode is off the thread's stack during such a call.
"""

from __future__ import annotations

from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from autograd_probe import events
from autograd_probe.capture.hooks.operations import Operations
from autograd_probe.capture.internals.compilers import (
    compile_context,
    hide_from_compiler,
    jit_tracing_state,
    transform_level,
)
from autograd_probe.capture.internals.functions import Kind
from autograd_probe.capture.internals.modes import insert_mode, remove_mode
from autograd_probe.capture.internals.modules import arguments_of_layer, is_compiled_module
from autograd_probe.capture.internals.tensors import no_torch_function
from autograd_probe.capture.naming.names import KnownModule, Names
from autograd_probe.capture.naming.trees import parameters_of
from autograd_probe.capture.state.arguments import tensors_within
from autograd_probe.capture.state.op import Op
from autograd_probe.capture.state.part import Part
from autograd_probe.capture.state.provenance import next_serial
from autograd_probe.capture.state.running import RunningOp
from autograd_probe.capture.state.sites import stack_at
from autograd_probe.capture.tracking.compiled_modules import add_parameters, outputs_left
from autograd_probe.capture.tracking.ddp import DdpReducers
from autograd_probe.capture.tracking.inputs import Inputs
from autograd_probe.capture.tracking.op_records import OpRecords
from autograd_probe.source.lines import Stack

# What `leave` needs, in a plain tuple for speed: where the thread stood before the call; the call as an operation, if
# it is recorded as one; the depth from which the mode was taken, if it was; and whether the module is a DDP wrapper.
Outer = tuple[Stack | None, nn.Module | None, events.Module | None]
Entered = tuple[Outer, RunningOp | None, int | None, bool]


class Modules(Part):
    """This is on the hot path, so it does without `guarded`."""

    names: Names
    inputs: Inputs
    records: OpRecords
    operations: Operations
    ddp: DdpReducers

    def enter(self, module: nn.Module, frame: FrameType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Entered | Op:
        """Return what `leave` needs. For the usual call of a plain layer, that is just its record."""
        if self.context.backwards:
            self.context.join_backward()
        thread = self.thread
        outer = outer_call, _, outer_record = thread.module_call, thread.module, thread.module_record
        call = depth = None
        try:
            stack = stack_at(frame, outer_call)
            known = self.names.modules.get(id(module))
            if known is not None and known.module() is not module:
                known = None
            if known is None or outer_record is None:
                with no_torch_function():
                    known = self._enter_outermost_or_new(module, known, stack)
            if known is None:
                thread.module_call = stack
                return outer, None, None, False
            if known.kind is not None and len(args) == 1 and not kwargs:
                arguments = arguments_of_layer(module, args[0])
                if arguments and not _is_traced():
                    depth = remove_mode(self.context.mode)
                # The mode was off already inside a step, or inside a torch function that it has seen.
                if arguments and depth is not None:
                    op = self.records.start_usual_layer(known.kind, stack, known.record, arguments)
                    if op is not None:
                        return op
                    with no_torch_function():
                        call = self.inputs.note(RunningOp(known.kind, stack, frame, arguments))
            elif known.is_opaque or (known.has_fast_path and not module.training):
                with no_torch_function():
                    call, depth = self._enter_unseen(module, known, stack, frame, (args, kwargs))
            elif known.is_ddp:
                self.ddp.enter(module, known.record)
            thread.module = module
            thread.module_record = known.record
            thread.module_call = stack
            return outer, call, depth, known.is_ddp
        except BaseException as error:
            if depth is not None:
                insert_mode(self.context.mode, depth)
            thread.module_call, thread.module, thread.module_record = outer
            if not isinstance(error, Exception):
                raise
            self.context.fault(error)
            return outer, None, None, False

    def _enter_outermost_or_new(self, module: nn.Module, known: KnownModule | None, stack: Stack) -> KnownModule | None:
        if transform_level() is not None or compile_context():
            return known
        self.context.give_thread_the_mode()
        if known is None or known.record.root in self.names.provisional:
            known = self.names.module(module)
        if known is None:
            return None
        if self.names.unconfirmed:
            self.names.unconfirmed.discard(known.record.root)
        if self.thread.module_record is None and self.thread.backward is None:
            self.context.emit(events.Forward(known.record, stack, next_serial()))
        return known

    def _enter_unseen(
        self, module: nn.Module, known: KnownModule, stack: Stack, frame: FrameType, arguments: object
    ) -> tuple[RunningOp | None, int | None]:
        """Take the mode off for compiled code, or for a transformer that could take its fast path without it.

        That also keeps code valid that was compiled before the block.
        """
        parameters = [] if is_compiled_module(module) else parameters_of(module)  # see `add_parameters`
        tensors = tuple(tensor for _, tensor in (*tensors_within(arguments), *parameters))
        is_training = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        if is_training and not known.is_opaque:
            return None, None
        call = None
        if transform_level() is None and self.context.sees_operations():
            call = self.inputs.note(RunningOp(Kind(known.record.type), stack, frame, tensors))
        return call, remove_mode(self.context.mode)

    def leave(self, entered: Entered | Op, result: Any, error: BaseException | None) -> None:
        if isinstance(entered, Op):
            try:
                if error is None:
                    self.records.finish_usual_layer(entered, result)
                else:
                    self.operations.refusals.exhaustion.explain(error, entered)
            except Exception as fault:
                self.context.fault(fault)
            finally:
                insert_mode(self.context.mode)
            return
        outer, call, depth, is_ddp = entered
        thread = self.thread
        try:
            if call is not None:
                self._leave_as_operation(call, result, error)
            elif is_ddp:
                self._leave_ddp(result, error)
            if error is not None:
                self.operations.refusals.after_call(call, {}, error)
        except Exception as fault:
            self.context.fault(fault)
        finally:
            thread.module_call, thread.module, thread.module_record = outer
            if depth is not None:
                insert_mode(self.context.mode, depth)

    def _leave_as_operation(self, call: RunningOp, result: object, error: BaseException | None) -> None:
        if error is not None:
            self.operations.fail(call, error)
            return
        with no_torch_function():
            module = self.thread.module
            if module is not None and is_compiled_module(module):
                outputs = outputs_left(self.context, call, [tensor for _, tensor in tensors_within(result)])
                if outputs:
                    add_parameters(self.context, call, module)
                self.operations.record(call, outputs)
            elif type(result) is Tensor:
                self.operations.record_one(call, result)
            else:
                self.operations.record(call, [tensor for _, tensor in tensors_within(result)])

    def _leave_ddp(self, result: object, error: BaseException | None) -> None:
        thread = self.thread
        assert thread.module_record is not None and thread.module_call is not None
        self.ddp.after_forward(thread.module, thread.module_record, thread.module_call, result, error is not None)
        if error is not None:
            self.operations.fail_in_ddp(error)


def _is_traced() -> object:
    return transform_level() is not None or jit_tracing_state() or compile_context()


for _entry in (Modules.enter, Modules.leave):
    hide_from_compiler(_entry.__code__, callees_too=True)
