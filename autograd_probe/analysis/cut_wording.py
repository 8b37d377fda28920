"""Says what made a cut. A cut is a place where a tensor lost its autograd history."""

from __future__ import annotations

from autograd_probe import events
from autograd_probe.analysis.sites import cut_site, cut_stack, where, where_without_grad
from autograd_probe.analysis.wording import operation_name, summary
from autograd_probe.report_data import Site
from autograd_probe.source.lines import Stack, TorchPart

_COMPARISONS = frozenset(["gt", "ge", "lt", "le", "eq", "ne", "equal", "greater", "less"])
CASTS = frozenset(["long", "int", "short", "byte", "char", "bool", "to", "type", "type_as"])
_CONSTRUCTORS = {"Parameter": "nn.Parameter()", "Variable": "Variable()"}


def cause(cut: events.Cut) -> str:
    """Name what made the cut, in words that can be the subject of a sentence."""
    operation = cut.operation.strip("_")
    match cut.kind:
        case "detach" | "copy" | "collective":
            return f"{operation}()"
        case "data":
            return ".data"
        case "number" if operation in ("item", "tolist"):
            return f"{operation}()"
        case "number":
            return "a conversion to a Python number"
        case "numpy":
            return "a detour through NumPy"
        case "rewrap":
            return _CONSTRUCTORS.get(operation, f"torch.{operation}()")
        case "discrete" if operation in _COMPARISONS:
            return "a comparison"
        case "discrete" if operation in CASTS:
            return "a cast to an integer type"
        case "discrete":
            return operation_name(cut.operation)
        case "grad":
            return "autograd.grad() without create_graph=True"
        case "gradient":
            return "backward() without create_graph=True"
        case "grad-mode" if passes(cut, TorchPart.SAMPLING):
            return "sample()"
        case "function" if passes(cut, TorchPart.CHECKPOINT):
            return "a reentrant checkpoint"
        case "function":
            return "a custom Function"
        case "frozen":
            return "freezing"
        case "constant":
            return "a new constant"
        case "sum":
            return "a sum of plain values"
    return "running without gradients"


def both(cuts: list[events.Cut], beside: Stack) -> str:
    """Name two cuts with their lines, in words that can be the subject of a sentence."""
    return " and ".join(_cause_with_line(cut, beside) for cut in cuts)


def notes_on(others: list[events.Cut], beside: Stack) -> list[str]:
    """Mention cuts that are not blamed. One that makes no difference as things stand is not worth a word."""
    notes = []
    for cut in others:
        if cut.standing is events.Standing.TARGET:
            notes.append(f"{_cause_with_line(cut, beside)} cuts a criterion's target, which is probably meant")
        elif cut.standing < events.Standing.TARGET:
            notes.append(f"{_cause_with_line(cut, beside)} cuts another path")
    return notes[:2]


def _cause_with_line(cut: events.Cut, beside: Stack) -> str:
    return f"{cause(cut)} on {where(cut_stack(cut), beside)}"


def described_site(cut: events.Cut) -> Site | None:
    """Return the cut's line, with a label that says what it does to the history."""
    return cut_site(cut, _label(cut))


def _label(cut: events.Cut) -> str:
    behind = f" from {summary(cut.sources)}" if cut.sources else ""
    if cut.kind == "discrete" or passes(cut, TorchPart.SAMPLING):
        return f"has no gradient, and ends the path{behind}"
    match cut.kind:
        case "grad-mode" if cut.stack:
            return f"switched gradients off for {where_without_grad(cut)}"
        case "grad-mode":
            return "ran with gradients off"
        case "function":
            return "none of its tensor arguments requires grad, so it records nothing"
        case "collective":
            return f"gives back tensors without a history{behind}"
        case "frozen":
            return f"froze {summary(cut.sources)}"
        case "constant":
            return "is not computed from any parameter"
        case "sum":
            return "adds a value that has no history"
        case "copy":
            return f"makes copies that are cut off{behind}"
        case "gradient":
            return "left plain values in .grad"
    return f"keeps the value and drops the history{behind}"


def passes(cut: events.Cut, part: TorchPart) -> bool:
    """Tell whether the cut was made inside that part of torch."""
    return cut.stack is not None and cut.stack.passes(part)
