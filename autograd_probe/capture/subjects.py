"""The live objects that a user passes to the probe: in `expect=`, `p.name()` and `report.reaches()`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autograd_probe import events
from autograd_probe.capture.internals.nodes import grad_fn_of
from autograd_probe.capture.internals.tensors import no_torch_function
from autograd_probe.capture.naming.names import Names
from autograd_probe.capture.naming.optimizers import Optimizers
from autograd_probe.capture.naming.parameters import Parameters
from autograd_probe.capture.naming.trees import tensors_of
from autograd_probe.capture.state.op import OP, Op
from autograd_probe.capture.state.part import Part
from autograd_probe.source.lines import Stack


class Subjects(Part):
    names: Names
    parameters: Parameters
    optimizers: Optimizers

    def parameters_of(self, subjects: list[Any]) -> list[events.Parameter]:
        """Return the records of the subjects' parameters, naming them if need be."""
        with no_torch_function():
            return self.parameters.of([tensor for subject in subjects for tensor in tensors_of(subject)])

    def known_names_in(self, target: object) -> list[str]:
        """Return the names of those of the target's parameters that the probe has met."""
        with no_torch_function():
            tensors = [tensor for subject in _flattened(target, "the target") for tensor in tensors_of(subject)]
            if not tensors:
                raise ValueError("the target has no parameters")
            leaves = map(self.tensors.known_leaf, tensors)
            return [leaf.record.name for leaf in leaves if leaf and leaf.record]

    def give_name(self, name: str, subject: object) -> Stack | None:
        """Name a module, an optimizer, a parameter or a loss. For a loss, return the line that made it."""
        if not isinstance(subject, (nn.Module, Optimizer, Tensor)):
            raise TypeError(f"name({name}=...) takes a module, an optimizer or a loss, not {type(subject).__name__}")
        with no_torch_function():
            record: events.Optimizer | events.Parameter | None = None
            if not isinstance(subject, Tensor):
                self.names.choose(subject, name)
                if isinstance(subject, Optimizer):
                    record = self.optimizers.known(subject).record
            elif grad_fn_of(subject) is not None:
                return _name_loss(name, subject)
            elif subject.requires_grad:
                (record,) = self.parameters.of([subject])
            else:
                raise ValueError(f"name({name}=...): this tensor has no history, so it is not a loss")
        if record is not None:
            record.name = name
            record.is_beyond_search = False
        return None


def _name_loss(name: str, loss: Tensor) -> Stack:
    whole: Op | None = grad_fn_of(loss).metadata.get(OP)
    op = whole and whole.of_result(loss.output_nr)
    if op is None or op.stack is None:
        raise ValueError(f"name({name}=...): this loss was computed outside the block")
    op.chosen_name = name
    op.extend_form(name)
    return op.stack


def target_items(target: object, label: str) -> list[object]:
    """Return the things in a target. Loose tensors become one item, as `model.parameters()` is one to the user."""
    items = _flattened(target, label)
    for item in items or [target]:
        if isinstance(item, str) or tensors_of(item):
            continue
        if isinstance(item, Tensor):
            raise ValueError(f"{label}: a tensor that is not a leaf has no parameters to train")
        raise ValueError(f"{label}: this {type(item).__name__} has no parameters to train")
    others = [item for item in items if not isinstance(item, Tensor)]
    tensors = [item for item in items if isinstance(item, Tensor)]
    if tensors:
        return [*others, tensors]
    return others


def _flattened(target: object, label: str) -> list[object]:
    """Return the modules, optimizers, tensors and names in a target. Anything else is refused."""
    if isinstance(target, (str, Tensor, nn.Module, Optimizer)):
        return [target]
    if isinstance(target, Iterable) and not isinstance(target, (bytes, dict)):
        return [item for part in target for item in _flattened(part, label)]
    raise TypeError(
        f"{label} must be a module, parameters, an optimizer, names or a list of them, not {type(target).__name__}"
    )


def torch_version() -> str:
    return str(torch.__version__)


def process_rank() -> int | None:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank()
    return None
