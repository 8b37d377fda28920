"""Torch's own layers that are just one operation. Recording the call as that costs much less than the mode does."""

from __future__ import annotations

from types import FrameType
from typing import TYPE_CHECKING, Any

from torch import Tensor, is_grad_enabled, nn
from torch.nn import Parameter

from autograd_probe import events
from autograd_probe.capture import internals
from autograd_probe.capture.forward.functions import Kind
from autograd_probe.capture.guard import Part
from autograd_probe.capture.internals import grad_fn_of, next_sequence_number
from autograd_probe.capture.records import OP, Leaf, Op, next_serial
from autograd_probe.source.lines import Stack

if TYPE_CHECKING:
    from autograd_probe.capture.forward.operations import Call

_NAMES = {
    nn.Linear: "linear",
    nn.Conv1d: "conv1d",
    nn.Conv2d: "conv2d",
    nn.LayerNorm: "layer_norm",
    nn.BatchNorm1d: "batch_norm",
    nn.BatchNorm2d: "batch_norm",
    nn.ReLU: "relu",
    nn.GELU: "gelu",
    nn.SiLU: "silu",
    nn.Tanh: "tanh",
    nn.Sigmoid: "sigmoid",
    nn.Dropout: "dropout",
}
_KINDS: dict[type, Kind] = {layer: Kind(name) for layer, name in _NAMES.items()}


def kind_of_layer(module: nn.Module) -> Kind | None:
    """None for a subclass, or a class whose forward someone has replaced."""
    kind = _KINDS.get(type(module))
    code = getattr(type(module).forward, "__code__", None)
    return kind if code is not None and "/torch/nn/modules/" in code.co_filename.replace("\\", "/") else None


class Layers(Part):
    """The mode is off this thread's stack during these calls."""

    def start(self, kind: Kind, stack: Stack, frame: FrameType, arguments: tuple[Any, ...]) -> Call | None:
        with internals.unobserved():
            return self.recorder.operations.start(kind, stack, frame, arguments, {})

    def start_usual(self, kind: Kind, stack: Stack, module: events.Module, arguments: tuple[Any, ...]) -> Op | None:
        """A shortcut to the record that `Operations` would make, for an input with a history and trained parameters."""
        if type(arguments[0]) is not Tensor or internals.mode_count() or not is_grad_enabled():
            return None
        tensors = self.tensors
        below = tensors.trace(arguments[0])
        if type(below) is not Op or self.recorder.deep or self.thread.region:
            return None
        op = Op()
        op.kind, op.stack, op.module, op.owner = kind, stack, module, tensors.owner
        op.fed, op.last, op.frozen, op.cuts, op.leaves = below.fed, below.last, below.frozen, below.cuts, ()
        for tensor in arguments[1:]:
            if type(tensor) is Parameter:
                leaf = tensors.trace(tensor)
                if type(leaf) is not Leaf or leaf.record is None or leaf.cuts or tensor.is_inference():
                    return None
                op.fed |= leaf.fed
                op.leaves += (leaf,)
                op.last = leaf
            elif tensor is not None and not self._is_inert(tensor):
                return None
        op.first = next_sequence_number()
        op.oldest, op.earliest_operand = below.oldest, below.first
        return op if below.first <= op.first else None  # each thread has its own numbers

    def _is_inert(self, buffer: Any) -> bool:
        return type(buffer) is Tensor and not (
            buffer.requires_grad or buffer.is_inference() or self.tensors.find(buffer)
        )

    def finish_usual(self, op: Op, result: Tensor) -> None:
        last, node = next_sequence_number(), grad_fn_of(result)
        if node is not None and node.metadata.setdefault(OP, op) is op:  # dropout may hand its input back
            self.recorder.operations.complete(op, result, last, next_serial())
            self.recorder.operations.secure(op, result, node)
