"""Warns of a step that makes finite weights NaN or infinite, although its gradients are finite."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from autograd_probe import events
from autograd_probe.analysis.repairs import Advice, Repair
from autograd_probe.analysis.rule import Rule
from autograd_probe.analysis.sites import present, site
from autograd_probe.analysis.wording import names_of, summary
from autograd_probe.report_data import Finding
from autograd_probe.source.rewrites import with_keyword

_WITH_EPSILON = ("Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Adagrad", "Adadelta")


class NonfiniteUpdate(Rule):
    code = "nonfinite-update"
    rank = 0

    def setup(self) -> None:
        self._overwritten: set[events.Parameter] = set()  # by other code, since the first step

    def _latest_steps(self) -> Iterator[events.Step]:
        return (step for step in self.program.history.rounds.recent_steps() if not step.skipped)

    def on_overwritten(self, event: events.Overwritten) -> None:
        if event.parameter not in self._overwritten and any(self._latest_steps()):
            self._overwritten.add(event.parameter)

    def on_nonfinite_update(self, event: events.NonfiniteUpdate) -> None:
        self.report_once(event.step.stack, self._finding, event.step, event.parameters, event.dtype)

    def on_nonfinite_weights(self, event: events.NonfiniteWeights) -> None:
        step = self.step_behind(event)
        if step is not None:
            self.report_once(step.stack, self._finding, step, event.parameters, "")

    def step_behind(self, event: events.NonfiniteWeights) -> events.Step | None:
        """Most steps are not sampled. Their gradients and the loss before them are known to be finite, though."""
        if not self._overwritten.isdisjoint(event.parameters):
            return None
        earlier = (step for step in self._latest_steps() if step.serial < event.backward.serial)
        return next((step for step in earlier if event.parameters[0] in step.parameters), None)

    def _finding(self, step: events.Step, parameters: Sequence[events.Parameter], dtype: str) -> Finding:
        """Without a dtype, the weights were not read around this step."""
        clock, optimizer = self.program.clock, step.optimizer
        its_round = self.program.history.rounds.of(step)
        iteration = its_round.iteration if its_round else clock.number_of(clock.index_at(step.serial) - 1)
        made = "made" if dtype else "probably made"
        help: list[Advice] = ["lower the learning rate, and check it and the optimizer's other options for NaN or zero"]
        notes = []
        if dtype == "float16" and optimizer.type in _WITH_EPSILON:
            notes.append("in float16 a small squared gradient is zero, and so is the usual eps, so it divides by zero")
            larger = with_keyword(optimizer.built.stack.user, "eps", "1e-4") if optimizer.built else None
            help = ["keep the weights in float32 and compute under autocast, or use bfloat16"]
            help.append(Repair("or raise eps", larger))
        return self.finding(
            "warning",
            f"{self.program.step_of(optimizer)} {made} {summary(parameters)} NaN or infinite in iteration {iteration}, "
            "from finite gradients",
            grade="seen" if dtype else "probable",
            sites=present(site(step.stack, "step", f"{optimizer.type} computed the update")),
            parameters=names_of(parameters),
            notes=notes,
            help=help,
            iteration=iteration,
        )
