"""Looks for a loss that is NaN or infinite when backward is called on it, and for the terms that made it so."""

from __future__ import annotations

import math
from typing import NamedTuple

from torch import Tensor

from autograd_probe import events
from autograd_probe.capture.checks.check import Check
from autograd_probe.capture.state.readout import UNREAD, Finite, Magnitude, Readout, is_finite
from autograd_probe.capture.state.running import RunningBackward, Update
from autograd_probe.capture.tracking.finite_values import FiniteValues
from autograd_probe.source.lines import Stack

Weights = dict[events.Parameter, Finite]


class _Loss(NamedTuple):
    backward: events.Backward
    roots: list[Finite]
    terms: dict[events.Term, list[Finite]]
    weights: Weights
    origin: events.Operation | None


class NonfiniteLosses(Check):
    values: FiniteValues
    readout: Readout

    def setup(self) -> None:
        # On a device the weights have to be asked about before the loss is known. One answer holds until they change.
        self._weights: tuple[events.Flow, Weights] | None = None

    def before_backward(self, backward: RunningBackward) -> None:
        if self.values.is_spoiled or backward.outer is not None:
            return
        self.values.loss_without_backward = None
        graph = backward.graph
        root_ops = [graph.ops[root] for root in graph.roots]
        if all(op and op.is_scalar and op.finite is True for op in root_ops):
            return
        # A scaler's product may overflow while the loss is fine.
        ops_of = {
            term: [op for op in graph.ops_of(numbers) if op.stack and not op.is_loss_scaling]
            for term, numbers in backward.plan.values.items()
        }
        for term, results in backward.plan.compiled_values.items():
            ops_of[term] += [op.of_result(result) for number, result in results for op in graph.ops_of([number])]
        tops = [ops_of[loss][0] for loss in backward.plan.flow.roots if ops_of[loss]]
        roots = [op.finite for op in tops if op.is_scalar]
        if not roots:
            outputs = backward.arguments.outputs
            roots = [self.readout.finite(each for each in outputs if isinstance(each, Tensor) and not each.dim())]
        if all(answer is True for answer in roots):
            return
        origins = [op.nonfinite_origin.operation for ops in ops_of.values() for op in ops if op.nonfinite_origin]
        terms = {term: [op.finite for op in ops] for term, ops in ops_of.items()}
        loss = _Loss(backward.event, roots, terms, self._ask_about_weights(backward), next(iter(origins), None))
        self.readout.later(self._judge, loss)

    def before_unrecorded_backward(self, backward: RunningBackward) -> None:
        loss = next(iter(backward.arguments.outputs), None)
        if self.values.is_spoiled or backward.outer is not None or not isinstance(loss, Tensor) or loss.dim():
            return
        value = self.readout.number(loss)
        if value is not None:
            self.readout.later(self._judge_unrecorded, value, backward.stack, self.context.listeners()[0].iterations)

    def _judge_unrecorded(self, loss: Magnitude, stack: Stack, iteration: int) -> None:
        """Infinity is left out, since it may be only a scaler's overflow."""
        if math.isnan(loss.value) and loss.value is not UNREAD and not self.values.is_spoiled:
            self.context.emit(events.UnrecordedNanLoss(stack, iteration))

    def _ask_about_weights(self, backward: RunningBackward) -> Weights:
        if self._weights is None or self._weights[0] is not backward.plan.flow:
            pairs = zip(backward.graph.variables, backward.leaves, strict=True)
            weights = {leaf.record: variable for variable, leaf in pairs if leaf.record and not leaf.record.is_input}
            answers = self.readout.finite_each(list(weights.values())) or []
            self._weights = backward.plan.flow, dict(zip(weights, answers, strict=False))
        return self._weights[1]

    def after_step(self, update: Update) -> None:
        self._weights = None

    def after_hand_update(self, update: events.HandUpdate, value: Tensor) -> None:
        self._weights = None

    def _judge(self, loss: _Loss) -> None:
        """Blame the finest terms that are not finite. Weights that were not finite before are no fault of theirs."""
        if self.values.is_spoiled or all(map(is_finite, loss.roots)):
            return
        self.values.is_spoiled = True
        weights = [parameter for parameter, answer in loss.weights.items() if not is_finite(answer)]
        if weights:
            self.context.emit(events.NonfiniteWeights(loss.backward, weights))
        else:
            spoiled = {term for term, answers in loss.terms.items() if not all(map(is_finite, answers))}
            spoiled = spoiled or set(loss.backward.flow.roots)
            finest = [term for term in loss.terms if term in spoiled and spoiled.isdisjoint(term.parts)]
            self.context.emit(events.NonfiniteLoss(finest, loss.backward.stack, loss.origin, loss.backward.serial))

    def end_block(self) -> None:
        if self.values.loss_without_backward is not None and not self.values.is_spoiled:
            self.context.emit(self.values.loss_without_backward)
        self.values.loss_without_backward = None
        self._weights = None
