"""Warns of steps that leave weights as they were, because the rate is zero or the update is lost in rounding."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator
from dataclasses import dataclass

from autograd_probe import events
from autograd_probe.analysis.rule import Rule
from autograd_probe.analysis.sites import present, site
from autograd_probe.analysis.wording import names_of, summary
from autograd_probe.report_data import Finding
from autograd_probe.words import counted

ENOUGH_TO_STALL = 3  # samples at the end of the run, since a schedule may well end at zero
SPENT_RATE = 1e-3  # of the highest that the optimizer has had
ENOUGH = 2  # steps that were compared whole; a sampled one has gone before them


@dataclass(eq=False)
class _Stuck:
    latest: events.Unchanged
    step: events.Step
    is_torchs: bool
    steps: int = 1
    is_warming_up: bool = False  # the latest change of its rate was a rise


@dataclass(eq=False)
class _Stall:
    """An optimizer that has trained moves no weight any more."""

    step: events.Step  # the latest that was sampled
    since: int  # iteration
    samples: int = 0


class UnchangedWeights(Rule):
    code = "unchanged-weights"
    rank = 10

    def setup(self) -> None:
        self._stuck: dict[events.Parameter, _Stuck] = {}
        self._training: set[events.Optimizer] = set()  # they have changed some weight
        self._stalled: dict[events.Optimizer, _Stall] = {}
        self._peak_rates: dict[events.Optimizer, float] = {}

    def on_sample(self, event: events.Sample) -> None:
        step = event.update
        if not isinstance(step, events.Step) or not event.parameters:
            return
        peak = self._peak_rates[step.optimizer] = max(self._peak_rates.get(step.optimizer, 0.0), step.rate)
        has_run_out = step.rate < SPENT_RATE * peak  # a model that has converged stands still too
        if any(event.changes) or not has_run_out:
            self._stalled.pop(step.optimizer, None)
        elif 0 in event.changes and step.optimizer in self._training:
            stall = self._stalled.setdefault(step.optimizer, _Stall(step, self.program.clock.total - 1))
            stall.samples += 1
            stall.step = step

    def on_weights_checked(self, event: events.WeightsChecked) -> None:
        for parameter in event.changed:
            self._training.add(event.step.optimizer)
            self._stuck.pop(parameter, None)
        for unchanged in event.unchanged:
            stuck = _Stuck(unchanged, event.step, event.is_torchs)
            earlier = self._stuck.get(unchanged.parameter)
            if earlier is not None:
                stuck.steps += earlier.steps
                is_steady = unchanged.rate == earlier.latest.rate
                stuck.is_warming_up = earlier.is_warming_up if is_steady else unchanged.rate > earlier.latest.rate
            self._stuck[unchanged.parameter] = stuck

    def verdicts(self, is_final: bool) -> Iterator[Finding]:
        groups = collections.defaultdict(list)
        for parameter in self.unignored(self._stuck):
            stuck = self._stuck[parameter]
            if (stuck.steps >= ENOUGH or stuck.latest.rate != 0) and self._is_fault(stuck):
                groups[stuck.step.optimizer, stuck.latest.rate == 0, stuck.latest.dtype].append(stuck)
        yield from map(self._finding, groups.values())
        for stall in self._stalled.values():
            if stall.samples >= ENOUGH_TO_STALL:
                yield self._of_stall(stall)

    def _of_stall(self, stall: _Stall) -> Finding:
        step = self.program.step_of(stall.step.optimizer)
        return self.finding(
            "note",
            f"{step} changed no sampled weight in the {stall.samples} checked iterations from iteration "
            f"{stall.since:,} on: its learning rate has fallen to {stall.step.rate:.2g}",
            sites=present(site(stall.step.stack, "step")),
            parameters=names_of(stall.step.parameters),
            help=["give the scheduler the run's true length, and step it once an epoch if it counts epochs"],
        )

    def _is_fault(self, stuck: _Stuck) -> bool:
        """Where the rest trains, a rate of zero holds a group still, and in full precision a gradient is just tiny."""
        if stuck.is_warming_up:
            return False
        if stuck.step.optimizer not in self._training:
            return True
        return stuck.latest.rate != 0 and stuck.latest.is_coarse and not stuck.latest.is_noise

    def _finding(self, group: list[_Stuck]) -> Finding:
        first = group[0]
        parameters = [stuck.latest.parameter for stuck in group]
        rate, dtype = first.latest.rate, first.latest.dtype
        if rate == 0:
            cause = "its learning rate is zero"
            repair = "if a scheduler sets the learning rate, call its step(), and check that its factor isn't always 0"
        elif first.latest.is_coarse:
            cause = f"its update is too small for {dtype}"
            repair = "keep these weights in float32 and compute under autocast, or raise the learning rate"
        else:
            cause = f"its update is too small for {dtype}"
            repair = "raise the learning rate, or scale the loss up"
        step = self.program.step_of(first.step.optimizer)
        steps = min(stuck.steps for stuck in group)
        checked = counted(steps, "checked iteration")
        may_be_meant = steps < ENOUGH or not first.is_torchs or (rate == 0 and bool(self._training))
        return self.finding(
            "note" if may_be_meant else "warning",
            f"{step} left {summary(parameters)} unchanged in {checked}, although it had a gradient: {cause}",
            sites=present(site(first.step.stack, "step", "" if math.isnan(rate) else f"ran with lr={rate:g}")),
            parameters=names_of(parameters),
            help=[repair],
        )
