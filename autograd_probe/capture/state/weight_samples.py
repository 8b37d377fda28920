"""Tells how far a step moves weights, from evenly spaced elements of each. No large weight is ever copied."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from autograd_probe.capture.internals.tensors import flatten_together, unnoticed, without_history
from autograd_probe.capture.state import cpu_values
from autograd_probe.capture.state.numbers import Batch, batches_of
from autograd_probe.capture.state.readout import Magnitude, Norms, Readout

FEWEST, MOST = 2**10, 2**14  # elements of one weight
MOST_IN_ALL = 2**22  # unless that leaves a weight less than the fewest
FEWEST_MOVED = 5  # if fewer elements make up the change in a sample, chance decides its size


def sample_length(count: int) -> int:
    """Return how many elements are sampled of each of so many weights."""
    return min(max(MOST_IN_ALL // max(count, 1), FEWEST), MOST)


class _Part(NamedTuple):
    """About a sample that is not the whole weight."""

    factor: float  # from a norm of the sample to that of the whole
    largest_change: Magnitude


class Movements:
    """For each weight, the norms of its sample and of the change in that."""

    def __init__(self, count: int) -> None:
        self.sizes = Norms(count)
        self.changes = Norms(count)
        self.parts: dict[int, _Part] = {}  # by position

    def overflowed(self) -> list[int]:
        """Return the positions of the weights that were finite, and are no longer."""
        sizes, changes = self.sizes.values(), self.changes.values()
        if math.isfinite(sum(filter(None, changes))):
            return []
        spoiled = [position for position, change in enumerate(changes) if not math.isfinite(change or 0)]
        return [position for position in spoiled if math.isfinite(sizes[position] or 0)]

    def estimates(self) -> tuple[list[float | None], list[float | None]]:
        """Return the norms of the whole weights and of their changes. A sample that missed most of that has none."""
        sizes, changes = self.sizes.values(), self.changes.values()
        for position, part in self.parts.items():
            size, change = sizes[position] or 0, changes[position] or 0
            if math.isfinite(change) and change <= math.sqrt(FEWEST_MOVED) * part.largest_change.value:
                sizes[position] = changes[position] = None
            else:
                sizes[position], changes[position] = size * part.factor, change * part.factor
        return sizes, changes


class _Copy(NamedTuple):
    """The samples of some weights, one after the other."""

    positions: list[int]  # among the weights
    forms: list[tuple[torch.Size, tuple[int, ...]]]  # the shape and strides of each, or on the CPU those that all have
    lengths: list[int]
    totals: list[int]  # the lengths of the whole weights
    numbers: Tensor


class WeightSample:
    """A copy of some elements of each weight. On a device, that takes one operation for each dtype."""

    def __init__(self, weights: Sequence[Tensor | None]) -> None:
        self._length = sample_length(len(weights))
        self._copies = self._copied(weights)

    def movements(self, weights: Sequence[Tensor | None], readout: Readout) -> Movements:
        """Ask how the same weights have changed since. One that is unreadable, or has a new form, has no norms."""
        movements = Movements(len(weights))
        for key, after in self._copied(weights).items():
            before = self._copies.get(key)
            if before is not None and (before.positions, before.forms) == (after.positions, after.forms):
                _compare(before, after, movements, readout)
        return movements

    def _copied(self, weights: Sequence[Tensor | None]) -> dict[object, _Copy]:
        with unnoticed(), without_history():
            batches = batches_of(weights, dense_only=True)
            return {key: self._copy_of(batch) for key, batch in batches.items()}

    def _copy_of(self, batch: Batch) -> _Copy:
        positions, weights = batch
        first = weights[0]
        if first.is_cpu and first.numel() <= self._length:  # they have one shape, and are copied whole
            lengths = [first.numel()] * len(weights)
            return _Copy(positions, [(first.shape, ())], lengths, lengths, cpu_values.stacked(weights))
        forms = [(numbers.shape, numbers.stride()) for numbers in weights]
        samples = [_spaced(numbers, self._length) for numbers in weights]
        joined = cpu_values.stacked(samples) if first.is_cpu else _joined(samples)
        return _Copy(positions, forms, list(map(Tensor.numel, samples)), list(map(Tensor.numel, weights)), joined)


def _compare(before: _Copy, after: _Copy, movements: Movements, readout: Readout) -> None:
    positions, lengths, totals = after.positions, after.lengths, after.totals
    with unnoticed():
        change = after.numbers.sub_(before.numbers)  # this copy is needed no more
        if change.is_cpu:
            movements.sizes.put(positions, cpu_values.norms_of_rows(before.numbers))
            movements.changes.put(positions, cpu_values.norms_of_rows(change))
            if lengths == totals:
                return
            changes = change.unbind()
        else:
            changes = torch.split(change, lengths)
            norms = readout.norms_on_device([*torch.split(before.numbers, lengths), *changes])
            movements.sizes.put_later(positions, norms[: len(positions)])
            movements.changes.put_later(positions, norms[len(positions) :])
    partial = [number for number, length in enumerate(lengths) if length < totals[number]]
    for number, largest in zip(partial, readout.magnitudes([changes[number] for number in partial]), strict=True):
        movements.parts[positions[number]] = _Part(math.sqrt(totals[number] / lengths[number]), largest)


def _spaced(numbers: Tensor, length: int) -> Tensor:
    """Return at most so many elements. Their distance shares no factor with the shape, so all columns get a turn."""
    total = numbers.numel()
    if total <= length:
        return numbers
    distance = -(-total // length)
    while math.gcd(distance, total) > 1:
        distance += 1
    if not numbers.is_contiguous():  # as with channels_last
        numbers = numbers.permute(sorted(range(numbers.dim()), key=numbers.stride, reverse=True))
    return numbers.reshape(-1)[::distance]


def _joined(samples: list[Tensor]) -> Tensor:
    if len(samples) == 1:  # joining would give a view of it
        return samples[0].flatten().clone()
    with torch.autocast(samples[0].device.type, enabled=False):
        joined: Tensor = flatten_together(samples)
    return joined
