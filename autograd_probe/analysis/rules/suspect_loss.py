"""Warns of a loss that compares all pairs of two batches by accident, or that takes probabilities for logits."""

from __future__ import annotations

from autograd_probe import events
from autograd_probe.analysis.repairs import Repair
from autograd_probe.analysis.rule import NewFlow, Rule
from autograd_probe.analysis.sites import operation_site, present
from autograd_probe.analysis.wording import operation_name
from autograd_probe.report_data import Finding
from autograd_probe.source import slope_rewrites
from autograd_probe.source.lines import Line, Stack


class SuspectLoss(Rule):
    code = "suspect-loss"
    rank = 3

    def setup(self) -> None:
        self._waiting: dict[Stack, events.SuspectLoss] = {}  # for a backward, without which it may be a metric

    def on_suspect_loss(self, event: events.SuspectLoss) -> None:
        self._waiting[event.loss.stack] = event

    def on_new_flow(self, event: NewFlow) -> None:
        for stack in [each for each in self._waiting if each in event.backward.flow.criteria]:
            suspect = self._waiting.pop(stack)
            build = self._of_probabilities if suspect.column is None else self._of_all_pairs
            self.report_once(suspect.origin.stack.shown, build, suspect)

    def _of_probabilities(self, suspect: events.SuspectLoss) -> Finding:
        loss, squashing = suspect.loss.name, operation_name(suspect.origin.name)
        title = f"give the loss the input of this {squashing}, and apply that only where you need probabilities"
        return self.finding(
            "warning",
            f"{loss} takes logits, and gets the output of {squashing}, so it squashes them a second time",
            sites=present(
                operation_site(suspect.origin, "origin", "makes probabilities"),
                operation_site(suspect.loss, "loss", "takes them for logits"),
            ),
            help=[Repair(title, slope_rewrites.without_squashing(_own_line(suspect)))],
        )

    def _of_all_pairs(self, suspect: events.SuspectLoss) -> Finding:
        assert suspect.column is not None
        length = suspect.length
        shapes = [f"[{length}, 1]", f"[{length}]"]
        first, second = shapes[::-1] if suspect.column else shapes
        sites = [operation_site(suspect.origin, "origin", f"broadcasts to [{length}, {length}]")]
        if suspect.loss is not suspect.origin:
            sites.append(operation_site(suspect.loss, "loss", f"reduces all {length * length:,} of them"))
        squeezed = slope_rewrites.with_column_squeezed(_own_line(suspect), suspect.column)
        return self.finding(
            "warning",
            f"{operation_name(suspect.origin.name)} takes {first} and {second}, "
            "so the loss compares each sample with every other",
            sites=present(*sites),
            help=[
                Repair("give both the same shape", squeezed, safe=True),
                "if all pairs are meant, make the column with [:, None], which says so",
            ],
        )


def _own_line(suspect: events.SuspectLoss) -> Line | None:
    stack = suspect.origin.stack
    return None if stack.library else stack.user
