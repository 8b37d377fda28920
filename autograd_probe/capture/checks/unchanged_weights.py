"""Looks for parameters that steps leave as they were, although they have a gradient.

The samples of `history.py` show which may be such. Only those are then compared whole, before and after each step.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from autograd_probe import events
from autograd_probe.capture.checks.check import SampledCheck
from autograd_probe.capture.checks.step_changes import Comparison
from autograd_probe.capture.internals.code import is_torchs
from autograd_probe.capture.state.readout import Magnitude, Readout
from autograd_probe.capture.state.running import Update
from autograd_probe.capture.state.sampling import LONGEST_SUSPICION

NOISE = 4  # times the dtype's epsilon: a gradient that small beside its layer's others is what is left of a zero


@dataclass(eq=False)
class _Suspect:
    share_of_layer: float = 1.0  # the size of its gradient's elements, over the largest such size in its layer
    steps: int = 0  # in which it was compared


class UnchangedWeights(SampledCheck):
    readout: Readout

    def setup(self) -> None:
        self._moving: set[events.Parameter] = set()  # they have been seen to change
        self._training: set[events.Optimizer] = set()  # they have been seen to change some weight
        self._suspects: dict[events.Parameter, _Suspect] = {}
        self._running: dict[events.Optimizer, Comparison] = {}

    def is_busy(self) -> bool:
        return bool(self._suspects or self._running)

    def note_sample(
        self, step: events.Step, gradients: Sequence[float | None], changes: Sequence[float | None]
    ) -> None:
        """Take in the norms of a sampled step's gradients, and of the changes in the weights' samples."""
        if self._moving.issuperset(step.parameters):
            return
        norms = zip(step.parameters, gradients, strict=True)
        sizes = {parameter: norm / math.sqrt(math.prod(parameter.shape)) for parameter, norm in norms if norm}
        changed = []
        for parameter, change in zip(step.parameters, changes, strict=True):
            if change is None or parameter in self._moving:
                continue
            if change:
                changed.append(parameter)
            elif parameter in sizes:
                self._suspects.setdefault(parameter, _Suspect()).share_of_layer = _share_of_layer(parameter, sizes)
        self._conclude(events.WeightsChecked(step, changed, []))

    def before_step(self, update: Update) -> None:
        step = update.event
        if self.context.is_measuring:  # it doesn't wait for a sample, so that a single step gets its answer
            for parameter in set(step.parameters).difference(self._moving, self._suspects):
                self._suspects[parameter] = _Suspect()
        if self._suspects and step.optimizer in self._training:
            self._clear_full_precision(update)
        if not self._suspects or step.skipped or isinstance(update.optimizer, torch.optim.LBFGS):
            return  # a line search may well end where it began
        is_due = update.is_sampled
        wanted = {each for each, suspect in self._suspects.items() if is_due or suspect.steps < LONGEST_SUSPICION}
        if wanted:
            self._running[step.optimizer] = Comparison(update, wanted, self.readout)

    def _clear_full_precision(self, update: Update) -> None:
        """While other weights train, such a one stands still because its gradient is tiny or its group is held."""
        for parameter, tensor in zip(update.event.parameters, update.tensors, strict=True):
            if parameter in self._suspects and not _is_coarse(tensor):
                del self._suspects[parameter]

    def after_step(self, update: Update) -> None:
        comparison = self._running.pop(update.event.optimizer, None)
        if comparison is None:
            return
        rates = {id(tensor): rate_of(group) for group in update.optimizer.param_groups for tensor in group["params"]}
        compared = []
        for position, gradient, change in comparison.finish(update):
            parameter, tensor = update.event.parameters[position], update.tensors[position]
            if parameter in self._suspects:
                compared.append((self._described(parameter, tensor, rates[id(tensor)]), gradient, change))
        self.readout.later(self._judge, update.event, compared, is_torchs(type(update.optimizer)))

    def _described(self, parameter: events.Parameter, tensor: Tensor, rate: float) -> events.Unchanged:
        suspect = self._suspects[parameter]
        suspect.steps += 1
        is_noise = tensor.dim() == 1 and suspect.share_of_layer < NOISE * torch.finfo(tensor.dtype).eps
        dtype = str(tensor.dtype).removeprefix("torch.")
        return events.Unchanged(parameter, rate, dtype, _is_coarse(tensor), is_noise)

    def _judge(
        self, step: events.Step, compared: list[tuple[events.Unchanged, Magnitude, Magnitude]], is_plain: bool
    ) -> None:
        changed = [each.parameter for each, _, change in compared if change.value != 0]  # or it could not be read
        unchanged = [each for each, gradient, change in compared if change.value == 0 < gradient.value]
        self._conclude(events.WeightsChecked(step, changed, unchanged, is_plain))

    def _conclude(self, checked: events.WeightsChecked) -> None:
        if checked.changed:
            self._training.add(checked.step.optimizer)
        self._moving.update(checked.changed)
        for parameter in checked.changed:
            self._suspects.pop(parameter, None)
        self.context.emit(checked)


def _is_coarse(weight: Tensor) -> bool:
    return weight.element_size() < 4


def _share_of_layer(parameter: events.Parameter, sizes: dict[events.Parameter, float]) -> float:
    layer = parameter.module.parameters if parameter.module and not parameter.module.children else []
    return sizes[parameter] / max(sizes.get(each, 0.0) for each in (parameter, *layer))


def rate_of(group: dict[str, object]) -> float:
    """A rate that is a tensor is not read, since it may be on a device."""
    rate = group.get("lr")
    return float(rate) if isinstance(rate, (int, float)) else math.nan
