"""Warns of a call of `clip_grad_norm_` or its kin that can't bound what the optimizer applies."""

from __future__ import annotations

from collections.abc import Iterator

from autograd_probe.analysis.clips import ClipLine, Miss
from autograd_probe.analysis.repairs import Advice, Repair
from autograd_probe.analysis.rule import NewFlow, Rule
from autograd_probe.analysis.sites import present, site, where_beside
from autograd_probe.analysis.wording import call_of, inputs_code, names_of, summary
from autograd_probe.report_data import Finding, Site
from autograd_probe.source import clip_rewrites
from autograd_probe.words import counted

# Of the ways in which one line has missed, the first in this order is reported.
_KINDS = ("spent", "scaled", "zeroed", "negative", "values", "elsewhere", "overtaken", "late", "early", "empty")
_HARMFUL = ("scaled", "zeroed", "negative")  # the step does apply what the clip has left
_CLIP_LABELS = {
    "spent": "gets an iterator that is used up",
    "scaled": "bounds gradients that are still scaled",
    "zeroed": "has a bound of 0",
    "negative": "has a negative bound",
    "values": "looks for the .grad of these tensors, which have none",
    "overtaken": "clips only what is there so far",
    "late": "finds gradients that were already applied",
    "early": "finds no gradients",
    "empty": "gets no parameters",
}


class IneffectiveClip(Rule):
    code = "ineffective-clip"
    rank = 11
    rests_on_absence = True

    def setup(self) -> None:
        self._has_frozen_parameters = False

    def on_new_flow(self, event: NewFlow) -> None:
        self._has_frozen_parameters |= any(share.state == "frozen" for share in event.backward.flow.shares)

    def verdicts(self, is_final: bool) -> Iterator[Finding]:
        shown = set()  # a line may have several callers
        for stack, line in self.program.clips.lines.items():
            miss = _worst_miss(line)
            if miss and (stack.shown, miss.kind) not in shown:
                shown.add((stack.shown, miss.kind))
                yield self._finding(miss)

    def _finding(self, miss: Miss) -> Finding:
        label = _CLIP_LABELS.get(miss.kind) or f"clips {summary(miss.clip.parameters)}"
        applies = f"applies the gradient of {summary(miss.parameters)} unclipped"
        if miss.kind in _HARMFUL:
            applies = "applies them"
        # A filter for the trainable parameters of a layer is rightly empty while that layer is frozen.
        may_be_meant = miss.kind == "empty" and self._has_frozen_parameters
        return self.finding(
            "note" if may_be_meant else "warning",
            self._message(miss),
            sites=present(site(miss.clip.stack, "clip", label), _cause(miss), site(miss.step.stack, "step", applies)),
            parameters=names_of(miss.parameters),
            notes=self._notes(miss),
            help=self._repairs(miss),
        )

    def _message(self, miss: Miss) -> str:
        clip = f"{miss.clip.function}()"
        step = self.program.step_of(miss.step.optimizer)
        backward = call_of(miss.backward) if miss.backward else "backward()"
        if miss.unscaled:
            scale = miss.unscaled.scale
            return (
                f"{clip} runs while the gradients are scaled by {scale:g}, "
                f"so it bounds them to {miss.clip.bound / scale:.2g}, not to {miss.clip.bound:g}"
            )
        messages = {
            "zeroed": f"{clip} sets the gradient of {summary(miss.parameters)} to zero, since its bound is 0",
            "negative": f"{clip} has a bound of {miss.clip.bound:g}, so {step} no longer follows the gradient",
            "spent": f"{clip} clips nothing: the iterator that it gets has already been used up",
            "values": f"{clip} clips nothing: it takes parameters, and was given other tensors",
            "empty": f"{clip} clips nothing: it is given no parameters",
            "early": f"{clip} clips nothing: it runs before {backward} has made the gradients",
            "late": f"{clip} has no effect: it finds only gradients that {step} has already applied",
            "overtaken": f"{clip} does not bound {step}: {backward} follows it, and nothing clips again",
            "elsewhere": f"{clip} clips {summary(miss.clip.parameters)}, but {step}, which follows, owns none of it",
        }
        return messages[miss.kind]

    def _notes(self, miss: Miss) -> list[str]:
        if miss.kind in ("spent", *_HARMFUL):
            return []
        return [f"it bounded no step in {counted(self.program.clock.iterations, 'iteration')}"]

    def _repairs(self, miss: Miss) -> list[Advice]:
        clip, step = miss.clip.stack, miss.step.stack
        match miss.kind:
            case "spent":
                return [Repair("keep the parameters in a list", clip_rewrites.listed_at_assignment(clip), safe=True)]
            case "empty":
                return ["pass it the parameters that are trained; an iterator gives them only once"]
            case "zeroed" | "negative":
                return ["to train without clipping, skip this call; otherwise give it a bound above 0"]
            case "values":
                return ["pass it the parameters themselves, once their gradients are in .grad"]
            case "elsewhere":
                title = f"if this line belongs to that step, clip {summary(miss.step.optimizer.parameters)}"
                return [Repair(title, clip_rewrites.with_parameters(clip, inputs_code(miss.step.optimizer.parameters)))]
        move = clip_rewrites.before_step(clip, step, miss.backward.stack if miss.backward else None)
        if miss.unscaled and miss.unscaled.is_in_step:
            title = "call the scaler's unscale_() before the clip, once for each step"
            return [Repair(title, *clip_rewrites.with_unscaling(move), safe=bool(move and move.is_plain))]
        if miss.unscaled:
            title = f"clip after unscale_() on {where_beside(miss.unscaled.stack, clip)}"
        else:
            title = f"clip after the last backward, just before the step on {where_beside(step, clip)}"
        is_only_reading = bool(move and move.is_plain) and miss.kind != "overtaken"
        return [Repair(title, *clip_rewrites.moved(move, is_unscaled=bool(miss.unscaled)), safe=is_only_reading)]


def _worst_miss(line: ClipLine) -> Miss | None:
    """A line that has worked is no fault where it finds nothing, unless its iterator or its bound has run out."""
    kinds = ("spent", "negative") if line.has_worked else _KINDS
    return next((line.misses[kind] for kind in kinds if kind in line.misses), None)


def _cause(miss: Miss) -> Site | None:
    if miss.unscaled and not miss.unscaled.is_in_step:
        return site(miss.unscaled.stack, "unscale", "divides the clipped gradients by the scale")
    if miss.backward and miss.kind in ("early", "overtaken"):
        return site(miss.backward.stack, "backward", "adds gradient after the clip")
    return None
