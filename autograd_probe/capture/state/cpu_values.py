"""Computes norms and finiteness on the CPU, of tensors that have passed the gate in `numbers`.

For a small tensor a call into torch costs more than its numbers do, so small ones are copied together first.
"""

from __future__ import annotations

import contextlib
import math

import torch
from torch import Tensor

from autograd_probe.capture.internals.tensors import flatten_together

MOST_WIDENED = 2**18  # numbers that are copied to float64 at a time
SMALL = 8192  # numbers, up to which copying a tensor costs less than a call of its own


def norms(tensors: list[Tensor]) -> list[float]:
    """Return the Euclidean norm of each. They have one dtype and shape."""
    if tensors[0].numel() <= SMALL:
        return norms_of_rows(stacked(tensors))
    return [norms_of_rows(tensor.unsqueeze(0))[0] for tensor in tensors]


def stacked(tensors: list[Tensor]) -> Tensor:
    """Copy tensors of one shape into the rows of a matrix."""
    with torch.autocast("cpu", enabled=False) if torch.is_autocast_enabled("cpu") else contextlib.nullcontext():
        return torch.stack(tensors).reshape(len(tensors), -1)


def norms_of_rows(rows: Tensor) -> list[float]:
    """Sum in float32, which needs no copy, unless the squares may have left its range."""
    if rows.dtype is not torch.float32:
        return list(map(_widened_norm, rows))
    found: list[float] = torch.linalg.vector_norm(rows, dim=tuple(range(1, rows.dim()))).tolist()
    if min(found) > 1e-12 and math.isfinite(sum(found)):
        return found
    return [norm if 1e-12 < norm < math.inf else _widened_norm(rows[row]) for row, norm in enumerate(found)]


def _widened_norm(numbers: Tensor) -> float:
    pieces = torch.split(numbers.reshape(-1), MOST_WIDENED)
    return math.hypot(*(torch.linalg.vector_norm(piece, dtype=torch.float64).item() for piece in pieces))


def is_finite(numbers: Tensor) -> bool:
    if numbers.numel() == 1:
        return math.isfinite(numbers.item())
    return math.isfinite(numbers.sum().item()) or bool(numbers.isfinite().all())  # the sum alone may overflow


def are_all_finite(tensors: list[Tensor]) -> bool:
    """A quick answer for a model's gradients, which are often many and small. False says only that it can't tell."""
    if not all(tensor.is_cpu for tensor in tensors):
        return False
    if tensors and max(map(Tensor.numel, tensors)) <= SMALL and not torch.is_autocast_enabled("cpu"):
        tensors = [flatten_together(tensors)]
    return math.isfinite(sum(tensor.sum().item() for tensor in tensors))
