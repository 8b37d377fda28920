"""Warns of a loss that becomes NaN or infinite, unless a step has spoiled the weights before."""

from __future__ import annotations

import collections
import math

from autograd_probe import events
from autograd_probe.analysis.clock import RECENT
from autograd_probe.analysis.rule import Rule
from autograd_probe.analysis.rules.nonfinite_update import NonfiniteUpdate
from autograd_probe.analysis.sites import operation_site, present, site, where
from autograd_probe.analysis.wording import listed, loss_of, names_of, operation_name, summary
from autograd_probe.report_data import Finding

DIVERGED = 1e3  # times its first value


class NonfiniteLoss(Rule):
    code = "nonfinite-loss"
    rank = 1

    def setup(self) -> None:
        self._was_nan_applied = False
        # On a device the news of a loss comes late, so each backward's serial is noted with its iteration.
        self._backwards: collections.deque[tuple[int, int | None]] = collections.deque(maxlen=RECENT)

    def on_backward(self, event: events.Backward) -> None:
        self._backwards.append((event.serial, self.program.current_iteration()))

    def on_nonfinite_gradient(self, event: events.NonfiniteGradient) -> None:
        self._was_nan_applied = True

    def on_nonfinite_loss(self, event: events.NonfiniteLoss) -> None:
        self.report_once(event.stack and event.stack.levels, self._finding, event)

    def on_unrecorded_nan_loss(self, event: events.UnrecordedNanLoss) -> None:
        self.report_once(event.stack.levels, self._of_unrecorded, event)

    def _of_unrecorded(self, event: events.UnrecordedNanLoss) -> Finding:
        steps = f"steps=range({max(event.iteration - 1, 0)}, {event.iteration + 1})"
        return self.finding(
            "warning",
            f"the loss was NaN in iteration {event.iteration}, which was not recorded",
            grade="unknown",
            sites=present(site(event.stack, "backward")),
            iteration=event.iteration,
            help=[*self._if_diverged(), f"to find the term, repeat the run with {steps}"],
        )

    def _if_diverged(self) -> list[str]:
        """A loss that was already huge overflows in whichever operation comes first, so that one is not to blame."""
        sizes = [max(map(abs, column.losses.values())) for column in self.program.history.columns if column.losses]
        finite = list(filter(math.isfinite, sizes))
        if not finite or not finite[0] or finite[-1] < DIVERGED * finite[0]:
            return []
        return [f"the loss had grown from {finite[0]:.3g} to {finite[-1]:.3g}: lower the learning rate, or clip"]

    def on_nonfinite_weights(self, event: events.NonfiniteWeights) -> None:
        if not self._was_nan_applied and self.other_rule(NonfiniteUpdate).step_behind(event) is None:
            self.report_once(event.backward.stack, self._of_weights, event)

    def _iteration_at(self, serial: int) -> int:
        iteration = dict(self._backwards).get(serial)
        if iteration is None:
            clock = self.program.clock
            return clock.number_of(clock.index_at(serial))
        return iteration

    def _of_weights(self, event: events.NonfiniteWeights) -> Finding:
        backward = event.backward
        return self.finding(
            "warning",
            f"{loss_of(backward)} is NaN or infinite, and so was {summary(event.parameters)} before its backward",
            grade="unknown",
            sites=present(site(backward.stack, "backward")),
            parameters=names_of(event.parameters),
            losses=[root.name for root in backward.flow.roots],
            iteration=self._iteration_at(backward.serial),
            help=["no recorded step did that: check the checkpoint, the initialisation, and code that writes to it"],
        )

    def _finding(self, event: events.NonfiniteLoss) -> Finding:
        names = [term.name for term in event.terms]
        origin = event.origin
        if origin is None:
            repair = (
                "run with deep=True to find the operation; "
                "look for an empty mean, a log or a division by zero, bad data, or a frozen weight"
            )
        else:
            operation = f"{operation_name(origin.name)} on {where(origin.stack)}"
            repair = f"guard the input of {operation}: clamp it, or skip the empty case"
        iteration = self._iteration_at(event.serial)
        return self.finding(
            "warning",
            f"{listed(names)} became NaN or infinite in iteration {iteration}, while the trained weights were finite",
            sites=present(
                operation_site(origin, "origin", "made the first value that is not finite"),
                *(site(term.stack, "loss", f"{term.name} is not finite") for term in event.terms[:2]),
                site(event.stack, "backward"),
            ),
            losses=names,
            help=[*self._if_diverged(), repair],
            iteration=iteration,
        )
