"""Recognises two losses that are surely not what was meant, when their line first runs.

One compares all pairs of two batches, because a column met a vector. The other takes probabilities for logits.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from autograd_probe import events
from autograd_probe.capture.internals import derivatives, functions
from autograd_probe.capture.internals.nodes import ACCUMULATE_GRAD
from autograd_probe.capture.internals.tensors import base_of
from autograd_probe.capture.state.makers import Maker, maker_of
from autograd_probe.capture.state.op import OP, AllPairs, Op
from autograd_probe.capture.state.running import RunningOp

_LONGEST_WAY = 8  # in nodes, from a loss down to the operation that makes it suspect


def all_pairs_in(first: Tensor, second: Tensor, making_columns: frozenset[str]) -> AllPairs | None:
    """Tell whether one is a column and the other a vector as long, unless such a function made the column."""
    if first.dim() + second.dim() != 3 or first.is_nested or second.is_nested:
        return None
    pairs = _column_and_vector(first.shape, second.shape)
    if pairs is None or _is_parameter(first) or _is_parameter(second):
        return None
    column = (first, second)[pairs.column]
    maker = maker_of(column)
    if maker is not None:
        return None if _may_be_among(maker, making_columns) else pairs
    base = base_of(column)  # without a history, only a view of a vector shows that it was made on purpose
    return None if base is not None and base.dim() == 1 else pairs


def _all_pairs_inside(operation: Maker, making_columns: frozenset[str]) -> AllPairs | None:
    """Do as `all_pairs_in` for the first two operands of a step of a compiled graph."""
    assert operation.call is not None and operation.step is not None
    operands = [operation.call.inside.trace.values[value] for value in operation.step.operands[:2]]
    pairs = _column_and_vector(operands[0].shape, operands[1].shape) if len(operands) == 2 else None
    makers = operation.operands()[:2]
    if pairs is None or any(maker and type(maker.node) is ACCUMULATE_GRAD for maker in makers):
        return None
    column, maker = operands[pairs.column], makers[pairs.column]
    if column.has_history and maker is not None:
        return None if _may_be_among(maker, making_columns) else pairs
    return None if column.is_view_of_vector else pairs


def _column_and_vector(first: Sequence[int | None], second: Sequence[int | None]) -> AllPairs | None:
    position = int(len(second) == 2)
    column, vector = (second, first) if position else (first, second)
    length = vector[0] if len(vector) == 1 else None
    if length is None or length < 2 or tuple(column) != (length, 1):
        return None
    return AllPairs(position, length)


def _is_parameter(tensor: Tensor) -> bool:
    return tensor.requires_grad and tensor.is_leaf


def _may_be_among(maker: Maker, names: frozenset[str]) -> bool:
    is_hidden = maker.name == derivatives.COMPILED_REGION or (maker.step is not None and not maker.name)
    return is_hidden or maker.name in names


def suspicion_of(call: RunningOp) -> events.SuspectLoss | None:
    """The call is one of torch's loss functions, or a reduction to a single number."""
    loss = events.Operation(call.stack, call.kind.name)
    name, inputs = call.kind.torch_name, call.inputs
    if name in functions.ELEMENTWISE_CRITERIA and len(inputs) > 1:
        pairs = all_pairs_in(inputs[0], inputs[1], derivatives.NEW_AXIS)
        if pairs is not None:
            return events.SuspectLoss(loss, loss, *pairs)
    return _suspicion_behind(loss, name, maker_of(inputs[0]) if inputs else None)


def suspicion_inside(criterion: Maker) -> events.SuspectLoss | None:
    """Do as `suspicion_of` for a step of a compiled graph."""
    loss = criterion.described()
    if loss is None or criterion.step is None:
        return None
    name = criterion.step.kind.torch_name
    if name in functions.ELEMENTWISE_CRITERIA:
        pairs = _all_pairs_inside(criterion, derivatives.NEW_AXIS)
        if pairs is not None:
            return events.SuspectLoss(loss, loss, *pairs)
    return _suspicion_behind(loss, name, criterion.operands()[0])


def _suspicion_behind(loss: events.Operation, name: str, of_input: Maker | None) -> events.SuspectLoss | None:
    if name in functions.CRITERIA_OF_LOGITS:
        squashing = _squashing_behind(of_input)
        return events.SuspectLoss(loss, squashing) if squashing else None
    if name not in functions.REDUCTIONS:
        return None
    makers = [of_input]  # the value may be the size of a difference, as its square or its absolute value is
    for maker in makers:
        if maker is None or len(makers) > 2 * _LONGEST_WAY:
            continue
        pairs = _all_pairs_of_arithmetic(maker)
        # Further down, a product of all pairs has its uses, as the norms under a matrix of cosines have.
        if pairs is not None and (maker.name != "Mul" or maker is of_input):
            origin = maker.described()
            return events.SuspectLoss(loss, origin, *pairs) if origin else None
        if maker.name in derivatives.SIZES:
            makers += maker.operands()
    return None


def _squashing_behind(maker: Maker | None) -> events.Operation | None:
    """Return the softmax or sigmoid that made a value, if that has since been at most reshaped or cast."""
    for _ in range(_LONGEST_WAY):
        if maker is not None and maker.name in derivatives.PROBABILITIES:
            return maker.described()
        if maker is None or maker.name not in derivatives.SAME_VALUES:
            break
        maker = maker.operands()[0]
    return None


def _all_pairs_of_arithmetic(maker: Maker) -> AllPairs | None:
    if maker.step is None:
        op: Op | None = maker.node.metadata.get(OP)
        return op.arithmetic.all_pairs if op else None
    if maker.name in ("Sub", "Mul"):
        return _all_pairs_inside(maker, derivatives.RESHAPES)
    return None
