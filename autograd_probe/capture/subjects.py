"""The live objects that a user passes to the probe: in `expect=`, `p.name()` and `report.reaches()`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autograd_probe import events
from autograd_probe.capture import internals
from autograd_probe.capture.internals import grad_fn_of
from autograd_probe.capture.naming.trees import tensors_of
from autograd_probe.capture.recorder import Recorder
from autograd_probe.capture.records import OP, Op
from autograd_probe.source.lines import Stack


def torch_version() -> str:
    return str(torch.__version__)


def process_rank() -> int | None:
    is_running = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_rank() if is_running else None


def flattened(target: object, label: str) -> list[object]:
    """The modules, optimizers, tensors and names in a target. Anything else is refused."""
    if isinstance(target, (str, Tensor, nn.Module, Optimizer)):
        found: list[object] = [target]
    elif isinstance(target, Iterable) and not isinstance(target, (bytes, dict)):
        found = [item for part in target for item in flattened(part, label)]
    else:
        raise TypeError(
            f"{label} must be a module, parameters, an optimizer, names or a list of them, not {type(target).__name__}"
        )
    return found


def target_items(target: object, label: str) -> list[object]:
    """Loose tensors become one item, as `model.parameters()` is one thing to the user."""
    items = flattened(target, label)
    for item in items or [target]:
        if not isinstance(item, str) and not tensors_of(item):
            what = "a tensor that is not a leaf" if isinstance(item, Tensor) else f"this {type(item).__name__}"
            raise ValueError(f"{label}: {what} has no parameters to train")
    tensors = [item for item in items if isinstance(item, Tensor)]
    return [*(item for item in items if not isinstance(item, Tensor)), *([tensors] if tensors else [])]


def records_of(recorder: Recorder, subjects: list[Any], *, naming: bool) -> list[events.Parameter]:
    with internals.unobserved():
        tensors = [tensor for subject in subjects for tensor in tensors_of(subject)]
        if naming:
            return recorder.parameters.of(tensors)
        return [leaf.record for tensor in tensors if (leaf := recorder.tensors.known_leaf(tensor)) and leaf.record]


def resolver(recorder: Recorder) -> Callable[[object], list[str]]:
    def resolve(target: object) -> list[str]:
        subjects = flattened(target, "the target")
        if not any(map(tensors_of, subjects)):
            raise ValueError("the target has no parameters")
        return [record.name for record in records_of(recorder, subjects, naming=False)]

    return resolve


def give_name(recorder: Recorder, name: str, subject: object) -> Stack | None:
    """For a loss, returns the stack of the line that made it."""
    if not isinstance(subject, (nn.Module, Optimizer, Tensor)):
        raise TypeError(f"name({name}=...) takes a module, an optimizer or a loss, not {type(subject).__name__}")
    with internals.unobserved():
        if not isinstance(subject, Tensor):
            recorder.names.choose(subject, name)
            if isinstance(subject, Optimizer) and (record := recorder.optimizers.known(subject).record):
                record.name, record.is_beyond_search = name, False
            return None
        if grad_fn_of(subject) is None:
            if not subject.requires_grad:
                raise ValueError(f"name({name}=...): this tensor has no history, so it is not a loss")
            (parameter,) = recorder.parameters.of([subject])
            parameter.name, parameter.is_beyond_search = name, False
            return None
        op: Op | None = grad_fn_of(subject).metadata.get(OP)
        if op is None or op.stack is None:
            raise ValueError(f"name({name}=...): this loss was computed outside the block")
        op.chosen = name
        op.form += (name,)
        return op.stack
