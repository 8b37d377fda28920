"""Warns when a step meets a gradient that is NaN or infinite, and names the operation whose backward made it."""

from __future__ import annotations

from autograd_probe import events
from autograd_probe.analysis.ledger import Update
from autograd_probe.analysis.rule import Rule
from autograd_probe.analysis.sites import operation_site, present, site
from autograd_probe.analysis.wording import names_of, operation_name, summary
from autograd_probe.report_data import Finding

# The keys are the names of autograd's nodes, without "Backward".
_REPAIRS = {
    "CompiledFunction": "its operations are fused: run once with TORCHDYNAMO_DISABLE=1 to find the one that made it",
    "Sqrt": "its slope at 0 is infinite: keep its input positive, as in x.clamp_min(1e-12).sqrt()",
    "Pow": "a power below 1 has an infinite slope at 0: keep its base positive, as in x.clamp_min(1e-12)",
    "Log": "its slope at 0 is infinite, and masking the result doesn't help: clamp its input, or use log_softmax",
    "Exp": "it overflows, and zero times infinity is NaN even in a branch that is not taken: clamp its input",
    "Div": "keep its divisor away from zero; masking the result doesn't help",
    "Acos": "its slope at ±1 is infinite: clamp its input to within 1e-6 of that",
    "Asin": "its slope at ±1 is infinite: clamp its input to within 1e-6 of that",
}
_GENERAL_REPAIR = "make its inputs safe before it runs; masking its result mends only the forward"
_FROM_OTHER_RANK = {"seen": "; it came from another rank", "probable": "; it probably came from another rank"}
_COMPARE_RANKS = "give the reports of all ranks to autograd-probe show, which names the rank and the line that made it"


class NonfiniteGradient(Rule):
    """Only the first is reported, since NaN in the weights makes every later gradient NaN too."""

    code = "nonfinite-gradient"
    rank = 2

    def on_nonfinite_gradient(self, event: events.NonfiniteGradient) -> None:
        step = event.update
        # A scaler skips a few steps in any healthy run, to find its scale.
        is_finding_scale = isinstance(step, events.Step) and step.scale is not None and not step.scale < 1
        if not is_finding_scale:
            self.report_once(None, self._finding, event, step)

    def _finding(self, gradient: events.NonfiniteGradient, step: Update) -> Finding:
        who = "an update by hand"
        if isinstance(step, events.Step):
            who = self.program.step_of(step.optimizer)
        if step.skipped:
            message = f"the scaler keeps skipping {who}: the gradient is not finite even at a scale below 1"
        else:
            message = f"{who} applied NaN or infinity to {summary(gradient.parameters)}"

        origin = gradient.origin
        iteration = gradient.unrecorded_iteration
        grade, notes = "seen", []
        if gradient.other_rank in _FROM_OTHER_RANK:
            grade = gradient.other_rank
            message += _FROM_OTHER_RANK[grade]
            notes = [_how_it_came(origin)]
            origin = None
            repair = _COMPARE_RANKS
        elif iteration is not None:
            option = f"steps=range({iteration}, {iteration + 1})"
            repair = f"that iteration was not recorded: to find the operation, repeat the run with {option}"
        elif origin is None:
            repair = "no operation's backward was seen to make it: check gradient hooks, and code that changes .grad"
            if gradient.other_rank:
                notes = [f"it may also have come from another rank: {_COMPARE_RANKS}"]
        elif origin.name == "BackwardHookFunction":
            message += f"; it began in a backward hook of {origin.module or 'a module'}"
            repair = "check what that hook returns"
        else:
            message += f"; it began in the backward of {operation_name(origin.name)}"
            repair = _REPAIRS.get(gradient.node, _GENERAL_REPAIR)
        if iteration is None:
            clock = self.program.clock
            iteration = clock.number_of(clock.index_at(step.serial) - 1)  # the clock has already counted this step
        return self.finding(
            "warning",
            message,
            sites=present(
                operation_site(origin, "origin", "its backward turned a finite gradient into NaN or infinity"),
                site(step.stack, "step", f"in iteration {iteration}"),
            ),
            parameters=names_of(gradient.parameters),
            help=[repair],
            iteration=iteration,
            notes=notes,
            grade=grade,
        )


def _how_it_came(collective: events.Operation | None) -> str:
    if collective is not None:
        return f"it came out of the backward of {operation_name(collective.name)}, which exchanges gradients"
    return "no backward on this rank turned a finite gradient into NaN or infinity"
