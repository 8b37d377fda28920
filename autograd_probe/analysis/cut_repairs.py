"""Says how to undo a cut, and chooses among several cuts the ones that the user may have to change."""

from __future__ import annotations

from collections.abc import Sequence

from autograd_probe import events
from autograd_probe.analysis.cut_wording import CASTS, cause, passes
from autograd_probe.analysis.repairs import Repair
from autograd_probe.analysis.sites import cut_decorator, cut_site, cut_stack, where, where_without_grad
from autograd_probe.analysis.wording import listed, summary
from autograd_probe.events import Standing
from autograd_probe.source import collective_rewrites, cut_rewrites, rewrites, write_rewrites
from autograd_probe.source.cut_rewrites import Undoing
from autograd_probe.source.edits import Rewrite
from autograd_probe.source.lines import TorchPart

_CHOICES = frozenset(["argmax", "argmin", "argsort", "max", "min", "sort", "topk", "multinomial"])
_WRAPPERS = frozenset(["tensor", "as_tensor", "asarray", "new_tensor", "scalar_tensor", "Variable", "Parameter"])
_DIFFERENTIABLE_FORMS = {  # of the collectives that torch.distributed.nn has under another name
    **dict.fromkeys(["all_gather_single", "all_gather_into_tensor", "all_gather_coalesced"], "all_gather"),
    "all_gather_object": "all_gather",
    **dict.fromkeys(["reduce_scatter_single", "reduce_scatter_tensor"], "reduce_scatter"),
}


def suspects(cuts: Sequence[events.Cut]) -> list[events.Cut]:
    """Return the first of these cuts, which are sorted, and the next one too if a run can't tell which is at fault.

    A criterion's target is taken to be cut on purpose. So is a network that no optimizer trains, beside one that is.
    """
    first, *others = cuts
    for other in others:
        is_as_likely = other.standing < Standing.TARGET or other.standing is first.standing is Standing.TARGET
        is_elsewhere = cut_site(other) != cut_site(first)
        if is_as_likely and is_elsewhere and other.kind != "copy" and _is_trained(other) == _is_trained(first):
            return [first, other]
    return [first]


def _is_trained(cut: events.Cut) -> bool:
    return any(parameter.owners for parameter in cut.sources)


def repairs(cuts: list[events.Cut], *, must_go: bool, is_shared: bool) -> list[Repair]:
    """Return a repair for each suspect.

    `must_go` says that the author can't have meant to keep all of them. `is_shared` says that the backward of another
    loss also ends at one of them, so that to undo it would mix that loss in.
    """
    if is_shared:
        return [Repair("another loss relies on this cut: keep the value with its history, and detach it only there")]
    if len(cuts) == 1:
        return [repair(cuts[0], must_go=must_go)]
    readings = []
    for cut, other in zip(cuts, reversed(cuts), strict=True):
        plain = repair(cut, must_go=False)
        condition = f"if gradient is meant to pass {where(cut_stack(cut), cut_stack(other))}"
        readings.append(Repair(f"{condition}, {plain.title}", *plain.rewrites))
    return readings


def repair(cut: events.Cut, *, must_go: bool) -> Repair:
    """Return the repair of one cut, with code only where the rewritten program is sure to keep the history."""
    line = cut.stack.innermost if cut.stack else None
    operation = cut.operation.strip("_")
    match cut.kind:
        case "detach" if passes(cut, TorchPart.STATE_DICT):
            return Repair("state_dict() detaches: use parameters() or named_parameters()")
        case "detach" | "data" if [later.kind for later in cut.later] == ["collective"]:
            return _repair_collective(cut.later[0], must_go, detach=cut)
        case "detach" | "data":
            return _undone("keep the history", cut, must_go)
        case "number" | "rewrap" if _copies_list(cut):
            return _undone("join the tensors without copying", cut, must_go)
        case "number":
            return _undone("keep it a tensor, and take the number only for logging", cut, must_go)
        case "numpy":
            return Repair("compute this with torch functions on the tensor itself, without detach() or numpy()")
        case "rewrap":
            return _undone("use the computed tensor as it is", cut, must_go)
        case "copy":
            return Repair("copy each parameter with clone(), which keeps the history")
        case "discrete" if operation in CASTS:
            return _undone("stay in floating point", cut, must_go=False)
        case "discrete" if operation in _CHOICES:
            return Repair(
                f"train on the scores from before {operation}, with a loss such as cross_entropy; keep this as a metric"
            )
        case "discrete":
            return Repair("train on the values from before this line, such as probabilities; keep this as a metric")
        case "collective":
            return _repair_collective(cut, must_go)
        case "grad":
            keyword = rewrites.with_keyword(line, "create_graph", "True")
            return Repair("make the gradient itself differentiable", keyword, safe=must_go)
        case "gradient":
            return Repair("take the gradient with torch.autograd.grad(..., create_graph=True), not from .grad")
        case "grad-mode" if passes(cut, TorchPart.SAMPLING):
            return Repair("draw with rsample(), or train on log_prob() of the sample")
        case "function" if passes(cut, TorchPart.CHECKPOINT):
            keyword = rewrites.with_keyword(line, "use_reentrant", "False")
            return Repair("use the non-reentrant checkpoint, which sees the parameters inside", keyword, safe=must_go)
        case "function":
            return Repair("pass the parameters to apply() as arguments, so that autograd sees them")
        case "frozen":
            return Repair(f"leave the part of {summary(cut.sources)} that is to be trained with requires_grad=True")
        case "constant":
            return Repair("skip backward() in this case, or return a zero with a history, such as prediction.sum() * 0")
        case "sum":
            return Repair("add the terms as the tensors that the model computed, not as numbers taken from them")
    return _repair_grad_mode(cut)


def _repair_collective(cut: events.Cut, must_go: bool, detach: events.Cut | None = None) -> Repair:
    """`torch.distributed.nn` is deprecated in later releases, but its successor has no gradient in earlier ones.

    `detach` is a cut of the value just before it was sent.
    """
    name = _DIFFERENTIABLE_FORMS.get(cut.operation, cut.operation)
    title = f"use torch.distributed.nn.functional.{name} on every rank, which sends the gradient back"
    if detach is not None:
        title = f"keep the history, and {title}"
    if cut.later or cut.stack is None:
        return Repair(title + _later_lines(cut))
    rewrite = collective_rewrites.differentiable(cut.stack.innermost, undoes_detach=detach is not None)
    is_one_statement = detach is None or where(detach.stack) == where(cut.stack)
    return Repair(title, rewrite if is_one_statement else None, safe=must_go)


def _copies_list(cut: events.Cut) -> bool:
    if cut.kind == "rewrap":
        return cut.from_many
    if cut.stack is None:
        return False
    # `torch.Tensor([a, b])` takes a number from each element.
    return cut.operation == "__float__" and cut_rewrites.calls_tensor_class(cut.stack.innermost)


def _undone(title: str, cut: events.Cut, must_go: bool) -> Repair:
    """Undo the cut, and every later line that would cut the value again. If one can't be, give only words."""
    chain = [cut, *cut.later]
    undoings = list(filter(None, map(_undoing, chain)))
    if len(undoings) < len(chain) or cut.standing is Standing.MOOT:
        return Repair(title + _later_lines(cut))
    may_hold_plain_numbers = any(later.from_many for later in cut.later)
    return Repair(title, *cut_rewrites.rewrites_for(undoings), safe=must_go and not may_hold_plain_numbers)


def _undoing(cut: events.Cut) -> Undoing | None:
    if cut.stack is None:
        return None
    line = cut.stack.innermost
    if _copies_list(cut):
        return cut_rewrites.stacked(line)
    if cut.kind != "rewrap":
        return cut_rewrites.without_conversion(line)
    if cut.operation not in _WRAPPERS:
        return None
    undoing = cut_rewrites.unwrapped(line)
    if undoing and cut.operation == "Parameter" and cut_rewrites.is_assigned_to_attribute(undoing):
        return None  # a module takes no plain tensor in a parameter's place
    return undoing


def _later_lines(cut: events.Cut) -> str:
    again = [f"{cause(later)} on {where(later.stack, cut.stack)}" for later in cut.later if later.stack]
    if not again:
        return ""
    return f"; {listed(again)} would cut it again"


def _repair_grad_mode(cut: events.Cut) -> Repair:
    # For `w = w - lr * w.grad`, no_grad() is right. The fault is that the line makes a new tensor.
    assigned = cut_rewrites.assigned_in(cut.at.user) if cut.at else None
    if cut.at and any(parameter.name == assigned for parameter in cut.sources):
        in_place = write_rewrites.in_place(cut.at.user)
        clearing = cut_rewrites.clearing_after(cut.at.user)
        return Repair("update it in place, so that it stays the same leaf, and clear its .grad", in_place, *clearing)
    if cut.stack is None:
        return Repair(
            "gradients were off before the block; widen the block to see where, or call torch.set_grad_enabled(True)"
        )
    line = where_without_grad(cut)
    removal = _without_grad_mode(cut)
    if removal:
        switch = "decorator" if cut_decorator(cut) else "`with`"
        title = f"remove the {switch} on {where(cut_stack(cut))}, if no other use of {line} needs gradients off"
        return Repair(title, removal)
    advice = f"run {line} with gradients on: move it out of this context, or switch them on again first"
    return Repair(advice + _later_lines(cut))


def _without_grad_mode(cut: events.Cut) -> Rewrite | None:
    if cut.later or cut.stack is None:
        return None
    return cut_rewrites.without_grad_mode(cut_decorator(cut) or cut.stack.innermost)
