"""Explains torch's error that a tensor "does not require grad and does not have a grad_fn"."""

from __future__ import annotations

from autograd_probe import events
from autograd_probe.analysis import cut_repairs, cut_wording, error_paths
from autograd_probe.analysis.repairs import Advice, Repair
from autograd_probe.analysis.rule import Rule
from autograd_probe.analysis.rules.dead_loss import DeadLoss
from autograd_probe.analysis.sites import cut_site, present, site
from autograd_probe.analysis.wording import names_of, summary
from autograd_probe.report_data import Finding
from autograd_probe.source import refusal_rewrites

_FROZEN_EARLIER = "they were frozen before the block; widen it to see where"


class NoGradPath(Rule):
    code = "no-grad-path"

    def explain_no_history(self, failure: events.NoHistory) -> Finding:
        name = failure.name or _unnamed(failure)
        if failure.frozen:
            return self._of_frozen(failure)
        if not failure.cuts:
            return self._without_cause(failure, name)

        suspects = cut_repairs.suspects(failure.cuts)
        cut = suspects[0]
        cause = cut_wording.cause(cut)
        hidden = summary(cut.sources) or "its input"
        grade = "seen"
        if len(suspects) > 1:
            grade = "probable"
            message = f"{cut_wording.both(suspects, failure.stack)} each cut {name} off; one may be meant"
        elif cut.kind == "frozen":
            message = f"{name} comes only from frozen parameters, those of {summary(cut.sources)}"
        elif cut.kind == "constant":
            message = f"{name} is a new constant, which no parameter went into"
        elif cut.kind == "sum":
            grade = "probable"
            message = f"{name} is a sum of values without history, which probably lost it as Python numbers"
        else:
            message = f"{cause} cut {name} off from {hidden}"

        cut_sites = [cut_wording.described_site(suspect) for suspect in suspects]
        raised = site(failure.stack, "raised", f"{name} has no history")
        notes = cut_wording.notes_on([other for other in failure.cuts if other not in suspects], failure.stack)
        if cut.kind == "frozen" and cut_sites[0] is None:
            notes.append(_FROZEN_EARLIER)
        is_shared = self.other_rule(DeadLoss).is_shared(suspects, failure.stack)
        repairs: list[Advice] = [*cut_repairs.repairs(suspects, must_go=not failure.observer, is_shared=is_shared)]
        if failure.observer:
            message += f", so {failure.observer}() has no gradient to wait for"
            repairs = _with_guard(failure, repairs)
        return self.finding(
            "error",
            message,
            grade=grade,
            sites=present(*cut_sites, raised),
            parameters=names_of(parameter for parameter in cut.sources if not parameter.is_input),
            help=repairs,
            notes=notes,
            path=error_paths.cut_path(name, raised, cause, hidden, cut_sites[0]),
        )

    def explain_nothing_to_train(self, failure: events.NothingToTrain) -> Finding:
        frozen = summary(failure.cut.sources)
        cause = cut_wording.described_site(failure.cut)
        return self.finding(
            "error",
            f"all of {frozen} is frozen, so no parameter is left for the optimizer",
            sites=present(cause, site(failure.stack, "raised", "got an empty list")),
            parameters=names_of(failure.cut.sources),
            help=[
                f"leave the part of {frozen} that is to be trained with requires_grad=True, or add it after freezing"
            ],
            notes=[] if cause else [_FROZEN_EARLIER],
        )

    def _of_frozen(self, failure: events.NoHistory) -> Finding:
        """The tensor is a parameter itself, of which grad() or a hook was to get the gradient."""
        frozen = summary(failure.frozen)
        cause = next((cut_site(cut, f"froze {frozen}") for cut in failure.cuts), None)
        repairs: list[Advice] = [
            f"if the gradient of {frozen} is needed, call requires_grad_() on it before the forward"
        ]
        if failure.observer:
            repairs = _with_guard(failure, repairs)
        else:
            repairs.insert(0, "ask only for the parameters that are trained: [p for p in ... if p.requires_grad]")
        return self.finding(
            "error",
            f"{frozen} is frozen, so it has no gradient for {failure.observer or 'autograd.grad'}()",
            sites=present(cause, site(failure.stack, "raised", "asks for that gradient")),
            parameters=names_of(failure.frozen),
            help=repairs,
            notes=[] if cause else [_FROZEN_EARLIER],
        )

    def _without_cause(self, failure: events.NoHistory, name: str) -> Finding:
        is_seen = failure.is_input or bool(failure.observer)
        if is_seen:
            message = f"{name} does not require grad"
            receiver = f"{failure.name}." if failure.name else ""
            repair = f"call {receiver}requires_grad_() before the forward"
        else:
            message = f"{name} has no history, and the probe saw nothing that requires grad go into it"
            repair = "widen the block to include the forward; if it does, check that the loss uses the model's output"
        grade = "seen" if is_seen else "unknown"
        return self.finding("error", message, sites=present(site(failure.stack, "raised")), help=[repair], grade=grade)


def _unnamed(failure: events.NoHistory) -> str:
    if failure.observer:
        return "a tensor"
    if failure.is_input:
        return "an input of autograd.grad()"
    return "the loss"


def _with_guard(failure: events.NoHistory, repairs: list[Advice]) -> list[Advice]:
    """A hook often stays in place for an evaluation, or is put on frozen layers too. Then the cut is meant."""
    guard = Repair(
        "if it is meant to have no gradient here, skip the call",
        refusal_rewrites.only_if_tracked(failure.stack.innermost),
    )
    return [guard, *repairs]
