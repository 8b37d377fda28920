"""Notes a call of one of torch's loss functions that builds a graph which no backward ever reaches."""

from __future__ import annotations

from collections.abc import Iterator

from autograd_probe import events
from autograd_probe.analysis.rule import NewFlow, Rule
from autograd_probe.analysis.sites import operation_site, present
from autograd_probe.report_data import Finding
from autograd_probe.source.cut_rewrites import assigned_in
from autograd_probe.source.holders import ranked_holders
from autograd_probe.source.lines import Stack
from autograd_probe.words import counted


class UnusedLoss(Rule):
    code = "unused-loss"
    rank = 31
    gives_only_notes = True

    def setup(self) -> None:
        self._made: dict[Stack, tuple[events.Criterion, int]] = {}  # each with the iteration that first made it
        self._reached: set[Stack] = set()

    def on_criterion(self, event: events.Criterion) -> None:
        self._made.setdefault(event.operation.stack, (event, self.program.clock.iterations))

    def on_interrupted(self, event: events.Interrupted) -> None:
        """A loss from a step that was cut short may have had its backward still to come. It counts if it recurs."""
        current = self.program.clock.iterations
        self._made = {stack: made for stack, made in self._made.items() if made[1] < current}

    def on_new_flow(self, event: NewFlow) -> None:
        self._reached.update(event.backward.flow.criteria)

    def unused(self) -> list[events.Criterion]:
        """Return the losses that no backward has reached, with those that are written by hand last."""
        if not self.program.losses.any_backward:
            return []
        unused = []
        for stack, (criterion, first) in self._made.items():
            if stack not in self._reached and not self.program.gaps.may_have_missed_turn(since=first):
                unused.append(criterion)
        return sorted(unused, key=lambda criterion: criterion.by_hand)

    def verdicts(self, is_final: bool) -> Iterator[Finding]:
        iterations = max(self.program.clock.iterations, 1)  # a block without a step has seen a part of one
        for criterion in self.unused():
            if criterion.by_hand:  # it is as likely a metric, unless it explains an unreached parameter
                continue
            name = name_of(criterion)
            yield self.finding(
                "note",
                f"no backward reached {name} in {counted(iterations, 'iteration')}",
                sites=present(operation_site(criterion.operation, "created", "builds a graph that nothing uses")),
                losses=[name],
                help=["add it to the loss; or, if it is only a metric, compute it under torch.no_grad()"],
            )


def name_of(criterion: events.Criterion) -> str:
    operation = criterion.operation
    holders = ranked_holders(operation.stack)
    if holders:
        return holders[0].name
    return assigned_in(operation.stack.innermost) or f"the result of {operation.name}"
