"""Warns when a step applies a gradient that an earlier step has already applied, as happens without zero_grad()."""

from __future__ import annotations

from autograd_probe import events
from autograd_probe.analysis.ledger import Applied, BackwardCall, Deposit, Update
from autograd_probe.analysis.repairs import Advice, Repair, placed
from autograd_probe.analysis.rule import Rule
from autograd_probe.analysis.sites import present, site, where
from autograd_probe.analysis.wording import covering, listed, names_of, spelled, summary
from autograd_probe.report_data import Finding
from autograd_probe.source import step_rewrites
from autograd_probe.source.lines import TorchPart

_BETWEEN_STEPS = "call zero_grad() between any two of its steps"


class StaleGradient(Rule):
    code = "stale-gradient"
    rank = 6
    rests_on_absence = True

    def setup(self) -> None:
        self._latest_backward = 0  # its serial
        # One update comes as several `Applied` events, which are gathered here into one finding.
        self._first: tuple[Update, Deposit] | None = None
        self._parameters: list[events.Parameter] = []
        self._deposits: list[Deposit] = []

    def on_applied(self, event: Applied) -> None:
        step = event.step
        for deposit in event.deposits:
            earlier = deposit.step
            if earlier is None or step.skipped or earlier.skipped:
                continue
            # An update by hand may take several operations, so it is stale only beside a newer deposit.
            if isinstance(step, events.Step) or any(other.step is None for other in event.deposits):
                self._first = self._first or (step, deposit)
                self._parameters += event.parameters
                self._deposits += event.deposits
                return

    def on_step(self, event: events.Step) -> None:
        self._report_gathered()

    def on_backward(self, event: events.Backward) -> None:
        self._report_gathered()  # no event marks the end of an update by hand, but it has ended by now
        self._latest_backward = event.serial

    def verdicts(self, is_final: bool) -> list[Finding]:
        self._report_gathered()
        return []

    def _report_gathered(self) -> None:
        if self._first is None:
            return
        step, deposit = self._first
        parameters = self.unignored(self._parameters)
        deposits = self._deposits
        self._first = None
        self._parameters = []
        self._deposits = []
        if parameters:
            # The key is the line, since optimizers that one loop steps have one cause.
            self.report_once(step.stack.levels, self._finding, step, deposit, parameters, deposits)

    def _finding(
        self, step: Update, deposit: Deposit, parameters: list[events.Parameter], deposits: list[Deposit]
    ) -> Finding:
        """`deposit` is the stale one, and `deposits` are all that the step applied."""
        parameters = self._uncleared_originals(deposits) or parameters
        part = summary(parameters)
        losses = [root.name for root in deposit.call.flow.roots]
        if isinstance(step, events.Step):
            who = self.program.step_of(step.optimizer)
            repairs = self._of_copy(step, parameters) or self._other_cause(step, deposit, part)
            repairs = repairs or self._clears(step, deposits, part)
        else:
            who = f"the update on {where(step.stack)}"
            repairs = [_cleared_by_hand(step, parameters)]
        return self.finding(
            "warning",
            f"{who} applied a gradient of {listed(losses)} to {part} that an earlier step had already applied",
            sites=present(
                site(deposit.call.stack, "backward", "left a gradient that nothing has cleared"),
                site(step.stack, "step", "applied it a second time"),
            ),
            parameters=names_of(parameters),
            losses=losses,
            help=repairs,
        )

    def _uncleared_originals(self, deposits: list[Deposit]) -> list[events.Parameter]:
        """Return the parameters whose applied gradient has gone into their master copy's a second time."""
        ledger = self.program.ledger
        copied = ledger.masters.copied_parameters()
        sources = dict.fromkeys(each for deposit in deposits for each in deposit.share.parameters if each in copied)
        groups = ledger.groups(sources).items()
        return [each for contents, group in groups if any(old.step for old in contents.deposits) for each in group]

    def _of_copy(self, step: events.Step, parameters: list[events.Parameter]) -> list[Advice]:
        """An optimizer that steps a master copy clears only that copy's gradient."""
        originals = [parameter for parameter in parameters if step.optimizer not in parameter.owners]
        if not originals:
            return []
        repair = _cleared_by_hand(step, originals)
        repair.title += f"; {spelled(step.optimizer)}.zero_grad() clears only that of its copy"
        return [repair]

    def _other_cause(self, step: events.Step, deposit: Deposit, part: str) -> list[Advice]:
        """Return the repair if the fault is something other than a loop without zero_grad()."""
        earlier = deposit.step
        if isinstance(earlier, events.Step) and earlier.optimizer is not step.optimizer:
            other = self.program.name_of(earlier.optimizer)
            return [
                f"{other} owns {part} too: give it to one optimizer only, or clear its gradient after {other}.step()"
            ]
        if step.again:
            cleared = step_rewrites.closure_cleared(deposit.call.stack, step.stack)
            return [Repair("start the closure with zero_grad()", cleared, safe=True)]
        if earlier and earlier.stack.levels != step.stack.levels and self._latest_backward < earlier.serial:
            # A scaler's step also unscales, so that is the one to keep.
            surplus = earlier if step.stack.passes(TorchPart.GRAD_SCALER) else step
            title = f"{where(earlier.stack, step.stack)} has already stepped on it, and one of the two steps is enough"
            return [Repair(title, step_rewrites.removed_call(surplus.stack, "step"))]
        return []

    def _clears(self, step: events.Step, deposits: list[Deposit], part: str) -> list[Advice]:
        """Place the missing zero_grad(). One after the step would let in the losses of other optimizers."""
        fresh = {deposit.call for deposit in deposits if deposit.step is None}
        foreign = {call for call in fresh if _is_for_another_optimizer(call, step, fresh)}
        own = min(fresh - foreign, key=lambda call: call.serial, default=None)
        before = step_rewrites.cleared_before_round(own.stack, step.stack) if own else None
        if own is None or not foreign:
            # Another optimizer's backward may be yet to come, as an actor's is that runs in every other iteration.
            if before and len(self.program.optimizers) > 1:
                return [Repair(f"{_BETWEEN_STEPS}, such as before line {before.line}", before, safe=True)]
            return [_cleared_after(step, _BETWEEN_STEPS, safe=True)]

        leak = max(foreign, key=lambda call: call.serial)
        other = f"the backward on {where(leak.stack, step.stack)}"
        place = f"line {before.line}" if before else where(own.stack, step.stack)
        if not any(deposit.step and deposit.call.stack is leak.stack for deposit in deposits):
            return [Repair(f"call zero_grad() before {place}, since {other} reaches {part} too", before, safe=True)]
        # The earlier step applied that gradient as well, which is what the author of a shared encoder may want.
        return [
            Repair(f"if {other} is not meant to train {part}, call zero_grad() before {place}", before),
            _cleared_after(step, f"if it is, {_BETWEEN_STEPS}", safe=False),
        ]


def _is_for_another_optimizer(call: BackwardCall, step: events.Step, fresh: set[BackwardCall]) -> bool:
    """Tell whether another optimizer stepped on this backward before the last of the `fresh` ones began."""
    latest = max(each.serial for each in fresh)
    return any(other.optimizer is not step.optimizer and other.serial < latest for other in call.applied_by.values())


def _cleared_after(step: events.Step, title: str, *, safe: bool) -> Advice:
    optimizer = step_rewrites.optimizer_at(step.stack)
    cleared = step_rewrites.cleared_after(step.stack, f"{optimizer}.zero_grad()") if optimizer else None
    if cleared is None:
        return f"{title}, such as after {where(step.stack)}"
    return Repair(f"{title}, such as after line {cleared.end_line}", cleared, safe=safe)


def _cleared_by_hand(update: Update, parameters: list[events.Parameter]) -> Repair:
    clears = []
    for part in covering(parameters):
        if isinstance(part, events.Module):
            clears.append(f"{spelled(part)}.zero_grad()")
        else:
            clears.append(f"{spelled(part)}.grad = None")
    cleared = step_rewrites.cleared_after(update.stack, *clears)
    return placed(f"clear the gradient of {summary(parameters)} after the update", cleared)
