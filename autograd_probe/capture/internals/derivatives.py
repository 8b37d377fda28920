"""What torch's backward nodes do. Built-in ones go by the name of their derivative, such as Exp for ExpBackward0."""

from __future__ import annotations

import functools
from typing import Any

from autograd_probe.capture.internals.code import is_class, is_torchs
from autograd_probe.capture.internals.nodes import Node, function_of

# These only move, drop or add up gradient.
ROUTING = frozenset(
    """
    Add Sub Rsub Neg Sum Mean T Transpose Permute View UnsafeView Reshape ReshapeAlias Squeeze Unsqueeze Expand Clone
    Alias Select Slice Split SplitWithSizes UnsafeSplit Unbind Cat Stack Index IndexSelect Gather AsStrided Repeat Flip
    Roll Where MaskedFill Relu Threshold Hardtanh Clamp MaxPool2DWithIndices AvgPool2D AdaptiveAvgPool2D ConstantPadNd
    Embedding
    """.split()
)
# A NaN that enters one of these shows in the gradients of its parameters.
LAYERS = frozenset({"Addmm", "Mm", "Convolution", "NativeLayerNorm", "NativeBatchNorm", "CudnnBatchNorm"})
VIEWS = frozenset("T Transpose Permute View Expand Squeeze Unsqueeze Select Slice Alias ReshapeAlias Split".split())
SLICES = frozenset({"Select", "Slice", "Index", "Narrow"})
CAST = "ToCopy"
SAME_VALUES = (VIEWS - {"Split"}) | {CAST, "Clone", "UnsafeView", "Index", "IndexSelect"}
NEW_AXIS = frozenset({"Unsqueeze"})  # as `x[:, None]` makes it too
RESHAPES = NEW_AXIS | {"View", "UnsafeView", "T", "Transpose", "Permute"}
PROBABILITIES = frozenset({"Softmax", "Sigmoid"})
# What turns a difference into an error, and weighs that
SIZES = frozenset({"Pow", "Abs", "Mul", "Div", "Sqrt", "Cosh", "Log", "Maximum"})
WRITE_TO_VIEW = "CopySlices"  # it wraps the write's own node, and shows none of its slots

# Torch's own custom Functions
REENTRANT_CHECKPOINT = "CheckpointFunction"
COMPILED_REGION = "CompiledFunction"
MODULE_BACKWARD_HOOK = "BackwardHookFunction"

RUNNING_STATISTICS = ("running_mean", "running_var")  # slots of batch norm that its backward in training doesn't use

_POSITIONS = {
    **dict.fromkeys(("self", "input"), 0),
    **dict.fromkeys(("other", "weight", "mat2", "vec", "tensor", "exponent", "tensor1", "weight0"), 1),
    **dict.fromkeys(("bias", "tensor2", "weight1"), 2),
}
_POSITIONS_AFTER_BIAS = {"mat1": 1, "mat2": 2, "mat": 1, "vec": 2, "batch1": 1, "batch2": 2}


def derivative_name(node: Node) -> str:
    """Return the name under which these tables know the node. It is empty for a Function that is not torch's own."""
    node_type: Any = type(node)
    return _name_of(node_type)


@functools.lru_cache(maxsize=2048)
def _name_of(node_type: Any) -> str:
    function = function_of(node_type)
    if function is None:
        name: str = node_type.__name__
        return name.partition("Backward")[0].rpartition(":")[2]
    if is_torchs(function):
        return function.__name__
    return ""  # someone's Function may be called Relu, and do anything


def argument_position(derivative: str, slot: str) -> int | None:
    """Return which argument of the forward operation a slot holds."""
    if derivative in ("Addmm", "Addmv", "Baddbmm"):
        return _POSITIONS_AFTER_BIAS.get(slot)
    return _POSITIONS.get(slot)


def passes_arguments_on(function: type) -> bool:
    """Whether result i of a custom Function is just its tensor argument i, as in those that DDP and FSDP insert.

    DataParallel's gives all its arguments once for each device, so there the count starts again after the last.
    """
    if is_class(function, "torch.nn.parallel._functions", "Broadcast"):
        return True
    is_ddps = is_class(function, "torch.nn.parallel.distributed", "_DDPSink")
    fsdp = "torch.distributed.fsdp._fully_shard._fsdp_param_group"
    return is_ddps or is_class(function, fsdp, "RegisterPostBackwardFunction")


def is_plain_addition(node: Node) -> bool:
    """Whether the node hands its gradient to both operands as it is."""
    return derivative_name(node) == "Add" and getattr(node, "_saved_alpha", None) == 1
