"""Reads, at each sampled step, the norm of every gradient and how far the step moves every weight."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autograd_probe import events
from autograd_probe.capture.checks.check import SampledCheck
from autograd_probe.capture.checks.term_values import TermValues, values_of
from autograd_probe.capture.checks.unchanged_weights import UnchangedWeights, rate_of
from autograd_probe.capture.internals.scalers import grad_scale_of
from autograd_probe.capture.internals.tensors import is_flat_shard
from autograd_probe.capture.state.provenance import Leaf
from autograd_probe.capture.state.readout import Magnitude, Norms, Readout
from autograd_probe.capture.state.running import RunningBackward, Update
from autograd_probe.capture.state.sampling import Sampling
from autograd_probe.capture.state.small_tensors import Group, SmallTensors, groups_of
from autograd_probe.capture.state.weight_samples import Movements, WeightSample
from autograd_probe.capture.tracking.finite_values import FiniteValues

_dtype_of = operator.attrgetter("dtype")
_Tensors = Sequence[Tensor | None]


class _Before(NamedTuple):
    """What was asked before a step."""

    step: events.Step
    totals: dict[object, Any]  # of the terms
    gradients: Norms  # those of the small ones are filled in after the step
    scale: Magnitude | None  # a fused optimizer unscales the gradients itself
    small: SmallTensors
    others: WeightSample | None  # of the weights that are not among those


class History(SampledCheck):
    terms: TermValues
    readout: Readout
    sampling: Sampling
    unchanged: UnchangedWeights
    values: FiniteValues

    def setup(self) -> None:
        self._before: dict[events.Optimizer, _Before] = {}  # for each sampled step in progress
        self._groups: dict[events.Optimizer, tuple[int, list[Group]]] = {}  # with the number of its weights
        self._updated_by_hand: set[events.Parameter] = set()
        self._after_backward: dict[events.Parameter, tuple[Norms, WeightSample]] = {}  # for those
        self.followers: list[Callable[[list[Leaf], list[float | None]], None]] = []  # they get each sample's norms

    def is_busy(self) -> bool:
        return bool(self._before)

    def before_step(self, update: Update) -> None:
        step = update.event
        totals = self.terms.take()
        if step.again:  # the first evaluation of a closure speaks for the step
            return
        self._before.pop(step.optimizer, None)
        if not update.is_sampled:
            return
        if step.skipped or not update.tensors:  # the overflow for which a scaler skips a step is no divergence
            self.readout.later(self._emit, step, totals, (), Norms(0), None, Movements(0))
            return
        step.rate = max(map(rate_of, update.optimizer.param_groups))
        weights = _without_flat_shards(update.tensors)
        grads: _Tensors = update.grads
        if weights is not update.tensors:
            grads = [None if weight is None else grad for weight, grad in zip(weights, grads, strict=True)]
        small = self._small_ones(step.optimizer, grads, weights)
        gradients, others = Norms(len(grads)), None
        if small.count < len(grads):
            gradients, others = self.readout.norms(small.others(grads)), WeightSample(small.others(weights))
        factor = grad_scale_of(update.optimizer)
        scale = None if factor is None else self.readout.number(factor)
        self._before[step.optimizer] = _Before(step, totals, gradients, scale, small, others)

    def _small_ones(self, optimizer: events.Optimizer, grads: _Tensors, weights: _Tensors) -> SmallTensors:
        """Sorting the weights by form takes as long as reading them, so it is done again only if they have changed."""
        count, groups = self._groups.pop(optimizer, (None, []))
        if count != len(weights):
            groups = groups_of(weights)
        small = SmallTensors(groups, grads, weights)
        if not small.has_left_out:
            self._groups[optimizer] = len(weights), groups
        return small

    def after_step(self, update: Update) -> None:
        if any(step.optimizer is update.optimizer for step in self.thread.steps):  # it calls its closure again
            return
        before = self._before.pop(update.event.optimizer, None)
        if before is None:
            return
        step, totals, gradients, scale, small, others = before
        has_same_parameters = list(update.event.parameters) == list(step.parameters)
        weights: _Tensors = update.tensors if has_same_parameters else [None] * len(step.parameters)
        if others is not None and has_same_parameters:
            movements = others.movements(small.others(_without_flat_shards(weights)), self.readout)
        else:
            movements = Movements(len(weights))
        small.read(weights, gradients, movements)
        self.readout.later(self._emit, step, totals, step.parameters, gradients, scale, movements)
        self.readout.later(self._judge_step, step, gradients, movements, list(map(_dtype_of, update.tensors)))
        if has_same_parameters:
            self.readout.later(self._tell_followers, update.leaves, gradients)

    def _tell_followers(self, leaves: list[Leaf], gradients: Norms) -> None:
        for follow in self.followers:
            follow(leaves, gradients.values())

    def _judge_step(self, step: events.Step, gradients: Norms, movements: Movements, dtypes: list[torch.dtype]) -> None:
        norms = gradients.values()
        if self.values.is_spoiled or not math.isfinite(sum(filter(None, norms))):
            return
        spoiled = movements.overflowed()
        if spoiled:
            self.values.is_spoiled = True
            parameters = [step.parameters[number] for number in spoiled]
            self.context.emit(events.NonfiniteUpdate(step, parameters, str(dtypes[spoiled[0]]).removeprefix("torch.")))
        else:
            self.unchanged.note_sample(step, norms, movements.changes.values())

    # Nothing announces an update by hand. So a parameter that has had one is looked at after each backward.

    def after_backward(self, backward: RunningBackward) -> None:
        if not self._updated_by_hand or not self.sampling.is_due or backward.has_failed:
            return
        variables = backward.graph.variables
        grads = backward.grads
        if not backward.arguments.accumulate_grad:
            by_input = dict(zip(map(id, backward.arguments.inputs), backward.results, strict=False))
            grads = [by_input.get(id(variable)) for variable in variables]
        found = [
            (leaf.record, variable, grad)
            for leaf, variable, grad in zip(backward.leaves, variables, grads, strict=True)
            if leaf.record is not None and leaf.record in self._updated_by_hand and grad is not None
        ]
        norms = self.readout.norms([grad for _, _, grad in found])
        for position, (parameter, variable, _) in enumerate(found):
            self._after_backward[parameter] = norms.only(position), WeightSample([variable])

    def after_hand_update(self, update: events.HandUpdate, value: Tensor) -> None:
        parameter = update.parameter
        self._updated_by_hand.add(parameter)
        totals = self.terms.take()
        if parameter in self._after_backward:
            gradient, weights = self._after_backward[parameter]
            movements = weights.movements([value], self.readout)
            self.readout.later(self._emit, update, totals, [parameter], gradient, None, movements)
        elif self.sampling.reads_losses:
            self.readout.later(self._emit_losses, update, totals)

    def _emit_losses(self, update: events.HandUpdate, totals: dict[object, Any]) -> None:
        if totals:  # on a device they are filled in only now
            self._emit(update, totals, (), Norms(0), None, Movements(0))

    def end_iteration(self) -> None:
        self._after_backward.clear()

    def end_block(self) -> None:
        self._after_backward.clear()
        self._before.clear()

    def _emit(
        self,
        update: events.Step | events.HandUpdate,
        totals: dict[object, Any],
        parameters: Sequence[events.Parameter],
        gradients: Norms,
        scale: Magnitude | None,
        movements: Movements,
    ) -> None:
        norms = gradients.values()
        if scale is not None:
            norms = [None if norm is None or not scale.value else norm / scale.value for norm in norms]
        self.context.emit(events.Sample(update, values_of(totals), parameters, norms, *movements.estimates()))


def _without_flat_shards(weights: _Tensors) -> _Tensors:
    """Put None in the place of a flat shard of FSDP's, whose norm is only one rank's."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return weights
    return [None if weight is None or is_flat_shard(weight) else weight for weight in weights]
