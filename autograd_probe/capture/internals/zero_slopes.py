"""Why each of torch's backward nodes can turn a gradient into zeros. The names are those of `derivatives.py`."""

from __future__ import annotations

import math
from collections.abc import Sequence

from autograd_probe.capture.internals import derivatives
from autograd_probe.capture.internals.nodes import Node
from autograd_probe.events import Killer

_KILLERS = {
    Killer.STEPWISE: "Round Floor Ceil Trunc Sign Sgn Gt Ge Lt Le Eq Ne",
    Killer.RANDOM: "Normal Bernoulli Poisson",
    Killer.DEAD: "Relu Threshold",
    Killer.CLAMPED: "Clamp ClampMin ClampMax Hardtanh Hardsigmoid Hardshrink Softshrink Maximum Minimum Fmax Fmin",
    Killer.SATURATED: "Sigmoid Tanh Softmax SafeSoftmax LogSoftmax Exp Softplus LogSigmoid Elu Gelu Silu Hardswish Erf",
    Killer.UNDERFLOW: derivatives.CAST,
}
KILLERS = {name: killer for killer, names in _KILLERS.items() for name in names.split()}

# These pick some elements, by position or by value. What they leave out is idle, and may be needed by the next batch.
SELECTIONS = (derivatives.ROUTING - KILLERS.keys()) | frozenset(
    """
    IndexAdd IndexPut IndexPutImpl IndexCopy IndexFill Scatter ScatterAdd ScatterReduce MaskedSelect MaskedScatter Take
    EmbeddingBag CopySlices Copy CopyBackwards Max Min Amax Amin Topk Sort Median Kthvalue Tril Triu Diagonal Unfold
    NllLoss NllLoss2D Fill Zero NanToNum GridSampler2D GridSampler3D UnsafeSplitWithSizes PackPaddedSequence
    """.split()
)
# These multiply. The gradient of one factor is zero where the other factor is. Each has the positions of its factors.
FACTORS = {
    **dict.fromkeys("Mul Div Mm Bmm Mv Dot Linear Matmul Convolution GroupedMm WeightNormInterface".split(), (0, 1)),
    **dict.fromkeys("NativeLayerNorm NativeGroupNorm NativeBatchNorm CudnnBatchNorm FusedRmsNorm".split(), (0, 1)),
    **dict.fromkeys("Addmm Addmv Addbmm Baddbmm Addcmul".split(), (1, 2)),
}
# All that lies between a loss and its terms is among these, or is a product with a constant.
SUMS = derivatives.VIEWS | frozenset("Add Sub Rsub Neg Sum Mean Stack Cat Clone ToCopy".split())

_SOFTMAXES = frozenset({"Softmax", "SafeSoftmax", "LogSoftmax"})


def name_by_slope(node: Node, name: str) -> str:
    """Return the name under which the tables above describe the node. A division that rounds is a step function."""
    return "Floor" if name == "Div" and getattr(node, "_saved_rounding_mode", None) else name


def normalises_one_element(node: Node, name: str, shapes: Sequence[Sequence[int] | None]) -> bool:
    """Tell whether the node's forward normalised over a single element. `shapes` are those of its inputs."""
    if name in _SOFTMAXES and shapes[0]:
        dim: int = node._saved_dim
        if dim >= 2**63:  # torch hands a negative one over as unsigned
            dim -= 2**64
        return shapes[0][dim] == 1
    if name == "NativeLayerNorm":
        return bool(math.prod(node._saved_normalized_shape) == 1)
    if name.startswith("ScaledDotProduct"):
        keys = shapes[1]
        return keys is not None and keys[-2] == 1
    return False
