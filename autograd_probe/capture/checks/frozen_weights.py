"""Looks whether a step changes frozen parameters, which it does not skip as long as they have a `.grad`."""

from __future__ import annotations

import collections

from autograd_probe import events
from autograd_probe.capture.checks.check import SampledCheck
from autograd_probe.capture.checks.step_changes import Compared, Comparison
from autograd_probe.capture.state.readout import Readout
from autograd_probe.capture.state.running import Update
from autograd_probe.capture.state.sampling import LONGEST_SUSPICION
from autograd_probe.source.lines import Stack


class FrozenWeights(SampledCheck):
    readout: Readout

    def setup(self) -> None:
        self._compared: collections.Counter[events.Parameter] = collections.Counter()  # in how many steps
        self._reported: set[events.Parameter] = set()
        self._running: dict[events.Optimizer, Comparison] = {}

    def is_busy(self) -> bool:
        return bool(self._running)

    def before_step(self, update: Update) -> None:
        step = update.event
        if not step.idle_frozen or step.skipped:
            return
        wanted = {each for each in step.idle_frozen if update.is_sampled or self._compared[each] < LONGEST_SUSPICION}
        wanted -= self._reported
        self._compared.update(wanted)
        self._running[step.optimizer] = Comparison(update, wanted, self.readout)

    def after_step(self, update: Update) -> None:
        comparison = self._running.pop(update.event.optimizer, None)
        if comparison is None:
            return
        lines = [leaf.frozen_at for leaf in update.leaves]
        self.readout.later(self._judge, update.event, comparison.finish(update), lines)

    def _judge(self, step: events.Step, compared: list[Compared], frozen_at: list[Stack | None]) -> None:
        causes = collections.defaultdict(list)
        for position, gradient, change in compared:
            parameter = step.parameters[position]
            if change.value > 0 and parameter not in self._reported:
                self._reported.add(parameter)
                causes[gradient.value != 0, frozen_at[position]].append(parameter)
        for (has_old_gradient, line), parameters in causes.items():
            self.context.emit(events.FrozenChanged(step, parameters, has_old_gradient, line))
