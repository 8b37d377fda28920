"""Computes norms and finiteness on the CPU, of tensors that have passed the gate in `numbers`.

For a small tensor a call into torch costs more than its numbers do, so small ones are copied together first.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from autograd_probe.capture.internals.tensors import flatten_together, unnoticed
from autograd_probe.capture.state.numbers import is_plain_gradient

MOST_WIDENED = 2**18  # numbers that are copied to float64 at a time
SMALL = 8192  # numbers, up to which copying a tensor costs less than a call of its own
SMALL_TO_SUM = 4096  # the same for a sum, which is the cheapest of calls
_is_cpu = operator.attrgetter("is_cpu")


def norms(tensors: list[Tensor]) -> list[float]:
    """Return the Euclidean norm of each. They have one dtype and shape."""
    if tensors[0].numel() <= SMALL:
        return norms_of_rows(stacked(tensors))
    return [norms_of_rows(tensor.unsqueeze(0))[0] for tensor in tensors]


def largest_magnitudes(tensors: list[Tensor]) -> list[float]:
    """Return the largest magnitude in each, or NaN if it has one. They have one dtype and shape."""
    if len(tensors) == 1 or tensors[0].numel() > SMALL:
        return list(map(largest_magnitude, tensors))
    found: list[float] = stacked(tensors).abs_().flatten(1).amax(1).tolist()
    return found


def largest_magnitude(numbers: Tensor) -> float:
    """`aminmax` is many times as fast as the infinity norm, but would copy a tensor that is not contiguous."""
    if not numbers.is_contiguous():
        return float(torch.linalg.vector_norm(numbers, math.inf).item())
    lowest, highest = torch.aminmax(numbers)  # a NaN comes out as both
    return max(abs(lowest.item()), abs(highest.item()))


def stacked(tensors: list[Tensor]) -> Tensor:
    """Copy tensors of one shape into the rows of a new one. A row has at least one dimension."""
    if torch.is_autocast_enabled("cpu"):
        with torch.autocast("cpu", enabled=False):
            return stacked(tensors)
    rows = torch.stack(tensors)
    return rows if rows.dim() > 1 else rows.unsqueeze(1)


def norms_of_rows(rows: Tensor) -> list[float]:
    """Sum in float32, which needs no copy, unless the squares may have left its range."""
    if rows.dtype is not torch.float32:
        return _widened_norms(rows)
    found = _norms_in(torch.float32, rows)
    if min(found) > 1e-12 and math.isfinite(sum(found)):
        return found
    if rows.numel() <= MOST_WIDENED:
        return _widened_norms(rows)
    return [norm if 1e-12 < norm < math.inf else _widened_norm(rows[row]) for row, norm in enumerate(found)]


def _widened_norms(rows: Tensor) -> list[float]:
    rows_at_a_time = MOST_WIDENED * len(rows) // rows.numel()
    if not rows_at_a_time:
        return list(map(_widened_norm, rows))
    if rows_at_a_time < len(rows):
        return [norm for some in torch.split(rows, rows_at_a_time) for norm in _widened_norms(some)]
    return _norms_in(torch.float64, rows)


def _norms_in(dtype: torch.dtype, rows: Tensor) -> list[float]:
    found: list[float] = torch.linalg.vector_norm(rows, dim=tuple(range(1, rows.dim())), dtype=dtype).tolist()
    return found


def _widened_norm(numbers: Tensor) -> float:
    pieces = torch.split(numbers.reshape(-1), MOST_WIDENED)
    return math.hypot(*(torch.linalg.vector_norm(piece, dtype=torch.float64).item() for piece in pieces))


def is_finite(numbers: Tensor) -> bool:
    if numbers.numel() == 1:
        return math.isfinite(numbers.item())
    return math.isfinite(numbers.sum().item()) or bool(numbers.isfinite().all())  # the sum alone may overflow


def is_plainly_finite(gradient: Tensor | None) -> bool:
    """A quick answer for a gradient that the engine is about to pass on. False says only that it can't tell."""
    if gradient is None:
        return True
    if not is_plain_gradient(gradient):
        return False
    with unnoticed():
        return math.isfinite(gradient.sum().item())


def are_all_finite(tensors: Sequence[Tensor]) -> bool:
    """A quick answer for a model's gradients, which are often many and small. False says only that it can't tell."""
    if not all(map(_is_cpu, tensors)):
        return False
    counts = list(map(Tensor.numel, tensors))
    small = [tensor for tensor, count in zip(tensors, counts, strict=True) if count <= SMALL_TO_SUM]
    if len(small) > 1 and not torch.is_autocast_enabled("cpu"):
        tensors = [flatten_together(small), *itertools.compress(tensors, map(SMALL_TO_SUM.__lt__, counts))]
    return math.isfinite(sum(map(Tensor.item, map(Tensor.sum, tensors))))
