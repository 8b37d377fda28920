"""Looks at a step that `steps="auto"` doesn't record: which parameters have a gradient, and whether it is finite."""

from __future__ import annotations

import itertools

from autograd_probe import events
from autograd_probe.capture.internals.scalers import found_inf_of
from autograd_probe.capture.internals.tensors import grad_of
from autograd_probe.capture.naming.optimizers import Optimizers
from autograd_probe.capture.state.part import Part
from autograd_probe.capture.state.provenance import next_serial
from autograd_probe.capture.state.readout import Finite, Readout, is_finite
from autograd_probe.capture.state.running import RunningStep
from autograd_probe.capture.tracking.finite_values import FiniteValues
from autograd_probe.capture.tracking.gradients import Gradients


class Sleep(Part):
    optimizers: Optimizers
    readout: Readout
    values: FiniteValues
    gradients: Gradients

    def setup(self) -> None:
        self._iteration = -1  # that of the latest step

    def after_step(self, step: RunningStep) -> None:
        """The clock has counted the step. This looks only now, since a closure computes the gradients inside it."""
        record, tensors, _ = self.optimizers.describe(step.optimizer)
        found = list(map(grad_of, tensors))
        has_grad = [grad is not None for grad in found]
        event = events.Step(record, step.stack, next_serial(), list(itertools.compress(record.parameters, has_grad)))
        self.context.emit(events.UnrecordedStep(event))
        if self.context.is_recording:  # it has just woken, so no backward can come unseen before the next step
            self.gradients.used_up.update(event.parameters)
        may_be_skipped = found_inf_of(step.optimizer) is not None  # a fused step leaves out an overflow by itself
        if self.values.is_spoiled or may_be_skipped:
            return
        answers = self.readout.finite_each(list(itertools.compress(found, has_grad)))
        if answers is not None:
            self._ask(event, answers)

    def _ask(self, step: events.Step, answers: list[Finite]) -> None:
        iteration = self.context.listeners()[0].iterations - 1
        if iteration != self._iteration:
            self._iteration = iteration
            self.readout.end_iteration()
        self.readout.later(self._judge, step, iteration, answers)
        self.readout.launch()
        self.readout.fetch_once_an_iteration()

    def _judge(self, step: events.Step, iteration: int, answers: list[Finite]) -> None:
        pairs = zip(step.parameters, answers, strict=True)
        spoiled = [parameter for parameter, answer in pairs if not is_finite(answer)]
        if spoiled and not self.values.is_spoiled:
            self.values.is_spoiled = True
            self.context.emit(events.NonfiniteGradient(step, spoiled, None, "", unrecorded_iteration=iteration))
