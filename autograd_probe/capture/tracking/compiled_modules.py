"""Completes the record of a compiled module's call, in which the probe has seen graphs but nothing between them."""

from __future__ import annotations

from torch import Tensor

from autograd_probe.capture.internals.nodes import safe_grad_fn_of
from autograd_probe.capture.state.context import Context
from autograd_probe.capture.state.running import RunningOp


def outputs_left(context: Context, call: RunningOp, outputs: list[Tensor]) -> list[Tensor]:
    """Return the outputs that are to count as made from all of the module's inputs. Its graphs explain the others."""
    tensors = context.tensors
    for output in outputs:
        node = safe_grad_fn_of(output)
        if node is None:
            continue
        op = tensors.op_of(node)
        if op.stack is None:  # it was made after the last graph, as a view of a result is
            op.borrow(call.kind, call.stack, context.thread.module_record, output.numel() == 1)
    return [output for output in outputs if output.requires_grad or tensors.detached(output) is None]
