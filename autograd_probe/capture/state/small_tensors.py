"""Samples a step's small gradients and weights on the CPU, whose cost lies in the calls that it takes to read them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from autograd_probe.capture.internals.tensors import unnoticed, without_history
from autograd_probe.capture.state.cpu_values import SMALL, norms_of_rows, stacked
from autograd_probe.capture.state.numbers import Form, may_all_have, plain_positions
from autograd_probe.capture.state.readout import Norms
from autograd_probe.capture.state.weight_samples import Movements, sample_length
from autograd_probe.interrupts import let_interrupt_pass


class Group(NamedTuple):
    """Small weights of one form."""

    form: Form
    positions: list[int]  # among the weights of a step


def groups_of(weights: Sequence[Tensor | None]) -> list[Group]:
    most = min(SMALL, sample_length(len(weights)))
    by_form = plain_positions(weights) or {}
    return [Group(form, positions) for form, positions in by_form.items() if form.shape.numel() <= most]


class SmallTensors:
    """Make it before the step. It gives the norms that `Readout.norms` and `WeightSample` would, in fewer calls.

    The groups may be those of an earlier step with as many weights. One that no longer fits is left out.
    """

    def __init__(self, groups: list[Group], grads: Sequence[Any], weights: Sequence[Any]) -> None:
        self.count = 0  # of the weights that it has taken
        self._stacks: list[tuple[Group, Tensor]] = []  # each has a group's gradients, and then its weights
        with unnoticed(), without_history():
            for group in groups:
                form, positions = group
                rows = _stacked_as(form, [*map(grads.__getitem__, positions), *map(weights.__getitem__, positions)])
                if rows is not None:
                    self._stacks.append((group, rows))
                    self.count += len(positions)
        self.has_left_out = len(self._stacks) < len(groups)

    def others(self, tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Return the gradients or the weights, with None for each that it has taken."""
        others = list(tensors)
        for group, _ in self._stacks:
            for position in group.positions:
                others[position] = None
        return others

    def read(self, weights: Sequence[Any], gradients: Norms, movements: Movements) -> None:
        """Fill in their norms after the step. Where a weight has a new form, its group has no movement."""
        with unnoticed(), without_history():
            for (form, positions), before in self._stacks:
                count = len(positions)
                norms = norms_of_rows(before)
                gradients.put(positions, norms[:count])
                after = _stacked_as(form, list(map(weights.__getitem__, positions)))
                if after is not None:
                    movements.sizes.put(positions, norms[count:])
                    movements.changes.put(positions, norms_of_rows(after.sub_(before[count:])))


def _stacked_as(form: Form, tensors: list[Tensor]) -> Tensor | None:
    """Return None unless all have that form. Torch compares their shapes and devices much faster than Python could."""
    try:
        rows = stacked(tensors) if may_all_have(form, tensors) else None
    except (RuntimeError, TypeError, ValueError) as error:
        let_interrupt_pass(error)
        return None
    return rows if rows is not None and rows.dtype is form.dtype else None
