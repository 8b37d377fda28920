"""Reads, at each sampled step, the norm of every gradient and how far the step moves every weight."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autograd_probe import events
from autograd_probe.capture.checks.check import Check
from autograd_probe.capture.checks.term_values import TermValues, values_of
from autograd_probe.capture.checks.unchanged_weights import UnchangedWeights, rate_of
from autograd_probe.capture.internals.scalers import grad_scale_of
from autograd_probe.capture.internals.tensors import is_flat_shard
from autograd_probe.capture.state.provenance import Leaf
from autograd_probe.capture.state.readout import Magnitude, Norms, Readout
from autograd_probe.capture.state.running import RunningBackward, Update
from autograd_probe.capture.state.sampling import Sampling
from autograd_probe.capture.state.weight_samples import Movements, WeightSample
from autograd_probe.capture.tracking.finite_values import FiniteValues

_dtype_of = operator.attrgetter("dtype")


class _Before(NamedTuple):
    """What was asked before a step."""

    step: events.Step
    totals: dict[object, Any]  # of the terms
    gradients: Norms
    scale: Magnitude | None  # a fused optimizer unscales the gradients itself
    weights: WeightSample


class History(Check):
    terms: TermValues
    readout: Readout
    sampling: Sampling
    unchanged: UnchangedWeights
    values: FiniteValues

    def setup(self) -> None:
        self._before: dict[events.Optimizer, _Before] = {}  # for each sampled step in progress
        self._updated_by_hand: set[events.Parameter] = set()
        self._after_backward: dict[events.Parameter, tuple[Norms, WeightSample]] = {}  # for those
        self.followers: list[Callable[[list[Leaf], list[float | None]], None]] = []  # they get each sample's norms

    def before_step(self, update: Update) -> None:
        step = update.event
        totals = self.terms.take()
        if step.again:  # the first evaluation of a closure speaks for the step
            return
        self._before.pop(step.optimizer, None)
        if not self.sampling.is_due_for(step.optimizer):
            return
        if step.skipped or not update.tensors:  # the overflow for which a scaler skips a step is no divergence
            self.readout.later(self._emit, step, totals, (), Norms(0), None, Movements(0))
            return
        step.rate = max(map(rate_of, update.optimizer.param_groups))
        gradients = self.readout.norms(_without_flat_shards(update.grads, update))
        scale = self.readout.number(grad_scale_of(update.optimizer))
        weights = WeightSample(_without_flat_shards(update.tensors, update))
        self._before[step.optimizer] = _Before(step, totals, gradients, scale, weights)

    def after_step(self, update: Update) -> None:
        if any(step.optimizer is update.optimizer for step in self.thread.steps):  # it calls its closure again
            return
        before = self._before.pop(update.event.optimizer, None)
        if before is None:
            return
        step = before.step
        has_same_parameters = list(update.event.parameters) == list(step.parameters)
        if has_same_parameters:
            movements = before.weights.movements(_without_flat_shards(update.tensors, update), self.readout)
        else:
            movements = Movements(len(step.parameters))
        self.readout.later(self._emit, step, before.totals, step.parameters, before.gradients, before.scale, movements)
        self.readout.later(self._judge_step, step, before.gradients, movements, list(map(_dtype_of, update.tensors)))
        if has_same_parameters:
            self.readout.later(self._tell_followers, update.leaves, before.gradients)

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


def _without_flat_shards(tensors: list[Tensor], update: Update) -> Sequence[Tensor | None]:
    """Leave out those that belong to a flat shard of FSDP's, since their norms are only one rank's."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return tensors
    return [None if is_flat_shard(weight) else each for weight, each in zip(update.tensors, tensors, strict=True)]
