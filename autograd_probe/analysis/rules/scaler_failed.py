"""Explains the errors of a GradScaler by the line that called it out of turn, went past it, or left it nothing."""

from __future__ import annotations

from autograd_probe import events
from autograd_probe.analysis import cut_repairs, cut_wording
from autograd_probe.analysis.ledger import ARRIVING
from autograd_probe.analysis.repairs import Advice, Repair
from autograd_probe.analysis.rule import Rule
from autograd_probe.analysis.sites import present, site, stack_of, where
from autograd_probe.analysis.wording import call_of, loss_of, names_of, spelled, summary
from autograd_probe.report_data import Finding, Site
from autograd_probe.source import scaler_rewrites as rewrites
from autograd_probe.source import step_rewrites

Account = tuple[str, Site | None, list[Advice]]  # the verdict, the line that caused it, and the help


class ScalerFailed(Rule):
    code = "scaler-failed"

    def setup(self) -> None:
        self._backward: events.Backward | None = None  # the latest
        self._step: events.Step | None = None  # the latest
        self._clear: events.Cleared | None = None  # the latest since that backward
        self._fresh_start = 0  # the serial of the latest backward that followed a clear

    def on_backward(self, event: events.Backward) -> None:
        if event.accumulates and event.outer is None:
            if self._clear is not None:
                self._fresh_start = event.serial
            self._backward = event
            self._clear = None

    def on_step(self, event: events.Step) -> None:
        self._step = event

    def on_cleared(self, event: events.Cleared) -> None:
        if event.parameters:
            self._clear = event

    def explain_scaler_failed(self, failure: events.ScalerFailed) -> Finding:
        message, cause, help = self._account(failure)
        owned = failure.optimizer.parameters if failure.optimizer and failure.kind in ("no-gradients", "frozen") else ()
        return self.finding(
            "error",
            message,
            sites=present(cause, site(failure.stack, "raised")),
            parameters=names_of(failure.parameters or owned),
            help=help,
            notes=[] if cause else ["the line that caused it was not seen; widen the block to include it"],
        )

    def _account(self, failure: events.ScalerFailed) -> Account:
        if failure.kind == "not-scaled":
            return self._not_scaled(failure)
        if failure.optimizer is None:
            return self._no_step(failure)
        name = self.program.name_of(failure.optimizer)
        match failure.kind:
            case "closure":
                built = site(stack_of(failure.optimizer.built), "created", f"built {name}")
                help = "run the forward and backward before the step; an optimizer that needs a closure can't be scaled"
                return f"a GradScaler can't pass a closure on to {name}", built, [help]
            case "after-step":
                return self._after_step(failure, name)
            case "unscaled-twice":
                return self._unscaled_twice(failure, name)
            case "unscaled-early":
                unscale = site(stack_of(failure.calls.get("unscale_")), "unscale", "found no gradients yet")
                moved = rewrites.moved_to_step(failure.calls["unscale_"].stack, failure.stack, after=False)
                repair = Repair("unscale after the backward, just before the step", *moved, safe=True)
                return f"the gradients of {name} were unscaled before the backward had made them", unscale, [repair]
            case "float16":
                return _in_float16(failure)
            case "frozen":
                frozen = summary(failure.optimizer.parameters)
                help = f"step {name} only while some of {frozen} requires grad"
                return f"all that {name} owns is frozen", site(failure.created, "cut", f"froze {frozen}"), [help]
        return self._no_gradients(failure, failure.optimizer)

    def _not_scaled(self, failure: events.ScalerFailed) -> Account:
        scaler, backward = rewrites.scaler_at(failure.stack), self._backward
        if backward is None:
            return f"{scaler} has not scaled any loss", None, [f"call {scaler}.scale(loss).backward() first"]
        if failure.loss_was_scaled:
            cause = site(backward.stack, "backward", "used another scaler")
            help = "use the same scaler for the backward and the step; one is enough for all optimizers"
            return f"another scaler than {scaler} scaled {loss_of(backward)}", cause, [help]
        repair = Repair("scale the loss", rewrites.with_loss_scaled(backward.stack, failure.stack), safe=True)
        cause = site(backward.stack, "backward", "went past the scaler")
        return f"{scaler} did not scale the loss of {call_of(backward)}", cause, [repair]

    def _step_past_scaler(self, failure: events.ScalerFailed, since: events.Change | None) -> Account | None:
        """An optimizer has stepped since then, though the scaler has no step on record."""
        step = self._step
        if step is None or (since is not None and step.serial < since.serial):
            return None
        if failure.optimizer not in (None, step.optimizer):
            return None
        scaler = rewrites.scaler_at(failure.stack)
        changes = [rewrites.with_step_through_scaler(step.stack, failure.stack)]
        if failure.method != "update":
            changes += rewrites.with_update_added(step.stack, failure.stack)
        title = f"call {scaler}.step({spelled(step.optimizer)}), and then {scaler}.update()"
        message = f"{self.program.step_of(step.optimizer)} went past {scaler}, which still waits for that step"
        return message, site(step.stack, "step", "stepped without the scaler"), [Repair(title, *changes, safe=True)]

    def _no_step(self, failure: events.ScalerFailed) -> Account:
        update, backward = failure.calls.get("update"), self._backward
        bypassed = self._step_past_scaler(failure, update)
        if bypassed is not None:
            return bypassed
        scaler = rewrites.scaler_at(failure.stack)
        if update is not None and (backward is None or backward.serial < update.serial):
            cause = site(update.stack, "cleared", "ended the iteration for the scaler")
            return f"{scaler} has already been updated", cause, ["update once, after the last optimizer's step"]
        cause = site(backward.stack, "backward", "has no step yet") if backward else None
        repair = Repair("update only after a step", *rewrites.moved_to_step(failure.stack, failure.stack, after=True))
        return f"{scaler}.update() came without a {scaler}.step() before it", cause, [repair]

    def _after_step(self, failure: events.ScalerFailed, name: str) -> Account:
        scaler, step, backward = rewrites.scaler_at(failure.stack), failure.calls.get("step"), self._backward
        message = f"{scaler} has stepped {name}, and has not been updated since"
        cause = site(stack_of(step), "step", f"stepped {name}")
        if step is None:
            return message, None, [f"call {scaler}.update() after each step"]
        if backward is not None and backward.serial > step.serial:
            added = rewrites.with_update_added(step.stack, failure.stack)
            return message, cause, [Repair(f"call {scaler}.update() after each step", *added, safe=True)]
        if failure.method == "step":
            return message, cause, ["step each optimizer once for each backward"]
        moved = rewrites.moved_to_step(failure.stack, failure.stack, after=False)
        repair = Repair("unscale and clip before the step", *moved, safe=True)
        return f"the gradients of {name} are unscaled after the step that used them", cause, [repair]

    def _unscaled_twice(self, failure: events.ScalerFailed, name: str) -> Account:
        first, backward = failure.calls.get("unscale_"), self._backward
        message = f"the gradients of {name} were unscaled already, and {name} has not stepped since"
        if first is None:
            return message, None, ["unscale once for each step"]
        bypassed = self._step_past_scaler(failure, first)
        if bypassed is not None:
            return bypassed
        cause = site(first.stack, "unscale", "unscaled them the first time")
        if backward is None or backward.serial < first.serial:
            removed = step_rewrites.removed_call(failure.stack, "unscale_")
            return message, cause, [Repair("unscale only once", removed, safe=True)]
        if self._fresh_start > first.serial:
            update = f"{rewrites.scaler_at(failure.stack)}.update()"
            return message, cause, [f"where you skip a step after unscale_(), still call {update}"]
        moved = rewrites.moved_to_step(first.stack, failure.stack, after=False)
        return message, cause, [Repair("unscale and clip after the last backward, before the step", *moved, safe=True)]

    def _no_gradients(self, failure: events.ScalerFailed, optimizer: events.Optimizer) -> Account:
        name, backward, clear = self.program.name_of(optimizer), self._backward, self._clear
        message = f"no parameter of {name} has a gradient for the scaler to check"
        if backward is None:
            return f"{message}, since no backward has run", None, ["call backward() before the step"]
        owned = set(optimizer.parameters)
        shares = [share for share in backward.flow.shares if not owned.isdisjoint(share.parameters)]
        if clear is not None and clear.stack is not None and any(share.state in ARRIVING for share in shares):
            cause = site(clear.stack, "cleared", "cleared them")
            if self.program.clock.stepped_since(backward.serial, optimizer):
                help = "where you skip a backward, skip the step and the update too"
                return f"{message}, since no backward has run after they were cleared", cause, [help]
            moved = step_rewrites.moved_clear(clear.stack, backward.stack, after=False)
            repair = Repair(f"clear before the backward on {where(backward.stack, clear.stack)}", *moved)
            return f"{message}, since they were cleared after the backward", cause, [repair]
        loss = loss_of(backward)
        cuts = sorted((share.cut for share in shares if share.cut), key=lambda cut: cut.standing)
        if cuts:
            repairs = cut_repairs.repairs(cuts[:1], must_go=False, is_shared=False)
            message += f", since {cut_wording.cause(cuts[0])} cut {loss} off from them"
            return message, cut_wording.described_site(cuts[0]), [*repairs]
        if failure.created is not None:
            cause = site(failure.created, "created", "made a new leaf, which leads to no parameter")
            help = "for a batch without a loss, skip the step and the update, or compute the zero from the output"
            return f"{message}, since the loss is a new leaf", cause, [f"{help}, as in output.sum() * 0"]
        cause = site(stack_of(optimizer.built), "created", f"gave it {summary(owned)}")
        help = f"build {name} from the model that runs, or step it only after a backward that reaches it"
        return f"{message}, since {loss} does not reach {summary(owned)}", cause, [help]


def _in_float16(failure: events.ScalerFailed) -> Account:
    part = summary(failure.parameters)
    title = "keep the parameters that require grad in float32, and let autocast do the casting"
    removed = step_rewrites.removed_call(failure.created, "half") if failure.created else None
    help: list[Advice] = [Repair(title, removed), "or train in bfloat16, which needs no scaler"]
    cause = site(failure.created, "created", f"made {part} float16")
    return f"{part} is trained in float16, whose gradients a GradScaler refuses to unscale", cause, help
