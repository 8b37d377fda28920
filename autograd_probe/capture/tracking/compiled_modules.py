"""Completes the record of a compiled module's call, in which the probe has seen graphs but nothing between them."""

from __future__ import annotations

from torch import Tensor, nn

from autograd_probe.capture.internals.nodes import safe_grad_fn_of
from autograd_probe.capture.internals.tensors import versions_of
from autograd_probe.capture.naming.trees import tensors_of
from autograd_probe.capture.state.context import Context
from autograd_probe.capture.state.running import RunningOp


def outputs_left(context: Context, call: RunningOp, outputs: list[Tensor]) -> list[Tensor]:
    """Return the outputs that are to count as made from all of the module's inputs. Its graphs explain the others."""
    if context.thread.compiled_node < call.first_node:  # no graph of it was seen
        return outputs
    tensors = context.tensors
    for output in outputs:
        node = safe_grad_fn_of(output)
        if node is None:
            continue
        op = tensors.op_of(node)
        if op.stack is None:  # it was made after the last graph, as a view of a result is
            op.borrow(call.kind, call.stack, context.thread.module_record, output.numel() == 1)
    return [output for output in outputs if not output.requires_grad and tensors.detached(output) is None]


def add_parameters(context: Context, call: RunningOp, module: nn.Module) -> None:
    """Count the module's parameters among the call's inputs. That takes time, and most calls can do without."""
    parameters = tensors_of(module)
    call.inputs = [*call.inputs, *parameters]
    call.sources += context.tensors.provenances(parameters)
    if call.versions is not None:
        call.versions += versions_of(parameters)
