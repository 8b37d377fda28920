"""Follows calls of custom Functions. The mode sees their forward, which runs without grad, but not `apply` itself."""

from __future__ import annotations

from types import FrameType
from typing import Any, NamedTuple, cast

import torch

from autograd_probe.capture.hooks.operations import Operations
from autograd_probe.capture.internals.compiled_functions import is_compiled
from autograd_probe.capture.internals.compilers import jit_tracing_state, transform_level
from autograd_probe.capture.internals.derivatives import passes_arguments_on
from autograd_probe.capture.internals.functions import Kind
from autograd_probe.capture.internals.modes import insert_mode, remove_mode
from autograd_probe.capture.internals.nodes import grad_fn_of
from autograd_probe.capture.state.arguments import tensors_within
from autograd_probe.capture.state.op import OP
from autograd_probe.capture.state.part import Part, guarded
from autograd_probe.capture.state.running import GradOff, RunningOp
from autograd_probe.capture.state.sites import stack_at
from autograd_probe.capture.state.traced_stacks import callers_of_graph
from autograd_probe.capture.tracking.compiled_calls import CompiledCalls
from autograd_probe.capture.tracking.inputs import Inputs
from autograd_probe.capture.tracking.op_records import OpRecords


class Applied(NamedTuple):
    function: type
    call: RunningOp
    grad_off_before: GradOff
    mode_depth: int | None  # from which the mode was taken, for a compiled graph


class CustomFunctions(Part):
    inputs: Inputs
    records: OpRecords
    operations: Operations
    compiled: CompiledCalls

    @guarded
    def before_apply(self, function: type, frame: FrameType, args: tuple[Any, ...]) -> Applied | None:
        if transform_level() is not None or jit_tracing_state():
            return None
        is_graph = is_compiled(function)
        if not is_graph and not self.context.sees_operations():  # the mode is off in a compiled module
            return None
        stack = stack_at(frame, self.thread.module_call)
        if is_graph:
            stack = callers_of_graph(stack)
        call = self.inputs.note(RunningOp(Kind(function.__name__), stack, frame, args))
        call.versions = None  # the mode will see the writes of its forward, and only its node is new
        mode_depth = remove_mode(self.context.mode) if is_graph else None
        applied = Applied(function, call, self.thread.grad_off, mode_depth)
        if torch.is_grad_enabled():
            self.thread.grad_off = (("function", stack),)
        return applied

    @guarded
    def after_apply(self, applied: Applied, result: object, error: BaseException | None) -> None:
        function, call, self.thread.grad_off, mode_depth = applied
        if mode_depth is not None:
            insert_mode(self.context.mode, mode_depth)
        if error is not None:
            self.operations.fail(call, error)
            return
        if is_compiled(function):
            self._after_compiled(function, call, cast(tuple[object, ...], result))
            return
        outputs = [tensor for _, tensor in tensors_within(result, 1) if tensor.requires_grad]
        if not outputs:
            return
        inside = list(filter(None, map(self.tensors.detached, outputs)))  # as they were made in its forward
        self.operations.record(call, outputs)
        for node in map(grad_fn_of, outputs):
            if node is not None and OP in node.metadata:
                self.records.note_function(node.metadata[OP], call, inside, passes_arguments_on(function))

    def _after_compiled(self, function: type, call: RunningOp, results: tuple[object, ...]) -> None:
        outputs = [tensor for tensor in results if isinstance(tensor, torch.Tensor) and tensor.requires_grad]
        if outputs:
            self.operations.record(call, outputs[:1])  # they all have the same node
            self.compiled.note(function, call, grad_fn_of(outputs[0]), results)
