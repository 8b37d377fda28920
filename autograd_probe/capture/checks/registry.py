"""The list of all checks, and the part through which the hooks call them."""

from __future__ import annotations

import functools

from torch import Tensor

from autograd_probe import events
from autograd_probe.capture.checks import (
    ddp,
    digests,
    failed_backward,
    foreign_updates,
    frozen_weights,
    history,
    measure,
    nonfinite_gradients,
    nonfinite_losses,
    postmortem,
    recorded_lines,
    restored_weights,
    retention,
    saved_memory,
    scaler_faults,
    stale_casts,
    stray_weights,
    term_values,
    unchanged_weights,
    untracked_writes,
    zero_gradients,
)
from autograd_probe.capture.checks.check import Check, SampledCheck
from autograd_probe.capture.checks.exhaustion import Exhaustion
from autograd_probe.capture.internals.allocations import is_out_of_memory
from autograd_probe.capture.state.context import is_explained
from autograd_probe.capture.state.part import Part, guarded
from autograd_probe.capture.state.readout import Readout
from autograd_probe.capture.state.running import RunningBackward, RunningOp, Update
from autograd_probe.capture.state.sampling import Sampling

# They are called in this order. Measuring comes before the hooks that look for NaN are on the graph.
CHECKS: list[type[Check]] = [
    saved_memory.SavedMemory,
    recorded_lines.RecordedLines,
    untracked_writes.UntrackedWrites,
    measure.Measure,
    nonfinite_losses.NonfiniteLosses,
    nonfinite_gradients.NonfiniteGradients,
    zero_gradients.ZeroGradients,
    unchanged_weights.UnchangedWeights,
    term_values.TermValues,
    history.History,
    frozen_weights.FrozenWeights,
    stale_casts.StaleCasts,
    restored_weights.RestoredWeights,
    stray_weights.StrayWeights,
    foreign_updates.ForeignUpdates,
    digests.Digests,
    ddp.DdpFaults,
    retention.Retention,
    scaler_faults.ScalerFaults,
    postmortem.Postmortem,
    failed_backward.FailedBackwards,  # last, since it takes any error that is left
]


class _Callees:
    """Some checks, by the moments of an iteration at which they have work to do."""

    def __init__(self, checks: list[Check]) -> None:
        self.before_backward = [each for each in checks if type(each).before_backward is not Check.before_backward]
        self.after_backward = [each for each in checks if type(each).after_backward is not Check.after_backward]
        self.before_step = [each for each in checks if type(each).before_step is not Check.before_step]
        self.after_step = [each for each in checks if type(each).after_step is not Check.after_step]
        self.end_iteration = [each for each in checks if type(each).end_iteration is not Check.end_iteration]


class Checks(Part):
    """Calls each check in turn, and has a device answer their questions. `Check` says what the moments mean."""

    readout: Readout
    sampling: Sampling
    exhaustion: Exhaustion

    def setup(self) -> None:
        self.members: list[Check] = []  # the recorder builds one for each entry of CHECKS
        self._during_rest: _Callees | None = None  # is None unless the sampled checks rest

    @functools.cached_property
    def _all(self) -> _Callees:
        return _Callees(self.members)

    @functools.cached_property
    def _between_samples(self) -> _Callees:
        return _Callees([check for check in self.members if not isinstance(check, SampledCheck)])

    @functools.cached_property
    def _sampled(self) -> list[SampledCheck]:
        return [check for check in self.members if isinstance(check, SampledCheck)]

    def before_backward(self, backward: RunningBackward) -> None:
        if self.sampling.reads_losses or self.context.is_measuring:
            self._during_rest = None
        if self._during_rest:
            self.sampling.rested_in = self.sampling.iteration
        elif not self.thread.steps:  # a closure's further backwards belong to the iteration of its first
            self.sampling.follow_clock()
        for check in (self._during_rest or self._all).before_backward:
            check.before_backward(backward)

    def before_unrecorded_backward(self, backward: RunningBackward) -> None:
        for check in self.members:
            check.before_unrecorded_backward(backward)

    def after_backward(self, backward: RunningBackward) -> None:
        for check in (self._during_rest or self._all).after_backward:
            check.after_backward(backward)
        self.readout.launch()  # clipping is about to change the gradients unseen

    def before_step(self, update: Update) -> None:
        if update.is_sampled or update.event.idle_frozen:
            self._during_rest = None
        for check in (self._during_rest or self._all).before_step:
            check.before_step(update)
        self.readout.launch()  # the step is about to change the weights
        self.readout.fetch_once_an_iteration()

    def after_step(self, update: Update) -> None:
        for check in (self._during_rest or self._all).after_step:
            check.after_step(update)

    def after_hand_update(self, update: events.HandUpdate, value: Tensor) -> None:
        for check in self.members:
            check.after_hand_update(update, value)

    def end_hand_updates(self) -> None:
        self.readout.fetch_once_an_iteration()

    @guarded
    def settle(self) -> None:
        """Get the answers that are still open, since a report is about to be made."""
        self.readout.fetch()

    def end_iteration(self, counted: int) -> None:
        self.sampling.go_to(counted)
        for check in (self._during_rest or self._all).end_iteration:
            check.end_iteration()
        self.readout.end_iteration()
        if not self._during_rest and not self.sampling.reads_losses:
            self._rest_until_next_sample()

    def _rest_until_next_sample(self) -> None:
        """Leave out the sampled checks, unless one is busy, or a device's answer may yet give it a suspect."""
        if self.context.is_measuring or self.context.backwards or self.readout.has_open_questions():
            return
        if not any(check.is_busy() for check in self._sampled):
            self._during_rest = self._between_samples

    @guarded
    def end_block(self) -> None:
        for check in self.members:
            check.end_block()

    def after_error(self, error: Exception, failed: RunningBackward | RunningOp | None) -> None:
        if is_out_of_memory(error):  # it is no fault of the line that happened to ask
            self.exhaustion.explain(error, failed)
            return
        for check in self.members:
            if is_explained(error):  # by an earlier check, or where it was first raised
                return
            check.after_error(error, failed)
