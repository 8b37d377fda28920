"""Walks trees of modules without running any of their code."""

from __future__ import annotations

from collections.abc import Iterator

from torch import Tensor, nn
from torch.optim import Optimizer

from autograd_probe.capture import internals
from autograd_probe.capture.naming import variables


def family(module: nn.Module) -> Iterator[nn.Module]:
    found, seen = [module], {id(module)}
    for member in found:
        yield member
        for _, child in internals.own_children(member):
            if id(child) not in seen:
                seen.add(id(child))
                found.append(child)


def parameters_of(module: nn.Module) -> list[tuple[str, Tensor]]:
    """Like `named_parameters`, which a subclass may have overridden."""
    found, seen = [("", module)], {id(module)}
    for path, member in found:
        fresh = [(f"{path}{key}.", child) for key, child in internals.own_children(member) if id(child) not in seen]
        seen.update(id(child) for _, child in fresh)
        found += fresh
    return [(path + key, tensor) for path, member in found for key, tensor in internals.own_parameters(member)]


def tensors_of(subject: object) -> list[Tensor]:
    if isinstance(subject, nn.Module):
        return [tensor for _, tensor in parameters_of(subject)]
    if isinstance(subject, Optimizer):
        return [tensor for group in subject.param_groups for tensor in group["params"]]
    return [subject] if isinstance(subject, Tensor) and subject.is_leaf else []


def members_of(module: nn.Module) -> list[tuple[str, nn.Module, bool]]:
    """Its children, then the modules that it keeps in plain lists and dicts."""
    members = [(f".{key}", child, True) for key, child in internals.own_children(module)]
    if not type(module).__module__.startswith("torch."):
        for attribute, value in variables.parts_of(module):
            if type(value) in (list, tuple, dict):
                inner = variables.parts_of(value)
                members += [(attribute + at, item, False) for at, item in inner if issubclass(type(item), nn.Module)]
    return members


def holds(holder: object, wanted: object) -> bool:
    if holder is wanted:
        return True
    if issubclass(type(holder), Optimizer):  # frameworks hand out wrappers
        attributes = vars(holder)
        return attributes.get("optimizer") is wanted or attributes.get("_optimizer") is wanted
    if issubclass(type(holder), nn.Module) and isinstance(wanted, nn.Module):
        members = list(family(holder))  # type: ignore[arg-type]
        return any(member is wanted for member in members) or any(m is wanted for _, m, _ in members_of(members[0]))
    return False
