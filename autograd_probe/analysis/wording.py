"""Names parameters, losses and operations for a message, as the user would write them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from autograd_probe import events
from autograd_probe.source.syntax import text_at

_OPERATION_NAMES = {
    "__setitem__": "an indexed assignment",
    "__getitem__": "indexing",
    "data": "an assignment to .data",
    "CompiledFunction": "a compiled graph",
}
_LONGEST_RECEIVER = 40


def listed(names: Iterable[str], most: int = 3) -> str:
    """Return `a, b and c`, or `a, b and 5 more` if there are too many."""
    unique = list(dict.fromkeys(names))
    if len(unique) > most:
        shown = unique[: most - 1]
        return f"{', '.join(shown)} and {len(unique) - len(shown)} more"
    parts = [", ".join(unique[:-1]), *unique[-1:]]
    return " and ".join(filter(None, parts))


def names_of(parameters: Iterable[events.Parameter]) -> list[str]:
    return list(dict.fromkeys(parameter.name for parameter in parameters))


def covering(parameters: Iterable[events.Parameter]) -> list[events.Module | events.Parameter]:
    """Return the largest modules that hold nothing but these parameters, and the parameters that are left over."""
    wanted = dict.fromkeys(parameters)
    known: dict[events.Module, bool] = {}

    def is_covered(module: events.Module) -> bool:
        if module not in known:
            known[module] = all(p in wanted for p in module.parameters) and all(map(is_covered, module.children))
        return known[module]

    found: dict[events.Module | events.Parameter, None] = {}
    for parameter in wanted:
        largest: events.Module | events.Parameter = parameter
        module = parameter.module
        while module is not None and is_covered(module):
            largest, module = module, module.parent
        found[largest] = None
    return list(found)


def summary(parameters: Iterable[events.Parameter]) -> str:
    """Name the parameters in a few words, such as `encoder and head.bias`. Unnamed inputs are a last resort."""
    given = list(parameters)
    named = [parameter for parameter in given if not (parameter.is_input and parameter.anonymous)]
    return listed(sorted(part.name for part in covering(named or given)))


def spelled(part: events.Module | events.Parameter | events.Optimizer) -> str:
    """Return code that gives the object, such as `self.stages[0]` for the module named stages.0."""
    root = part
    if isinstance(part, events.Module):
        root = part.root
    elif isinstance(part, events.Parameter) and part.module:
        root = part.module.root
    name = part.name
    if not isinstance(root, events.Parameter) and root.spelled and name.startswith(root.name):
        name = root.spelled + name.removeprefix(root.name)
    return re.sub(r"\.(\d+)(?=\.|$)", r"[\1]", name)


def as_attribute(name: str) -> str:
    """Return `self.mask` for `model.block.mask`, which is how the module's own forward would write it."""
    return f"self.{name.rpartition('.')[2]}"


def inputs_code(parameters: Sequence[events.Parameter], some_frozen: bool = False) -> str:
    """Return code for a list of the parameters, such as backward() takes for `inputs=`."""
    parts = sorted(covering(parameters), key=lambda part: part.name)
    if len(parts) == 1 and isinstance(parts[0], events.Module):
        iterable = f"{spelled(parts[0])}.parameters()"
        as_list = f"list({iterable})"
    else:
        iterable = as_list = f"[{', '.join(map(_list_item, parts))}]"
    if some_frozen:
        return f"[p for p in {iterable} if p.requires_grad]"
    return as_list


def _list_item(part: events.Module | events.Parameter) -> str:
    if isinstance(part, events.Module):
        return f"*{spelled(part)}.parameters()"
    return spelled(part)


def loss_of(backward: events.Backward) -> str:
    return listed(root.name for root in backward.flow.roots)


def call_of(backward: events.Backward) -> str:
    """Name the call, as in `critic_loss.backward()`."""
    name = loss_of(backward)
    if not backward.accumulates:
        if backward.outer:
            return f"autograd.grad() inside {call_of(backward.outer)}"
        return f"autograd.grad({name})"
    # A short expression such as scaler.scale(loss) is quoted, so that the user recognises the line.
    receiver, is_method, _ = text_at(backward.stack.user, 200).rpartition(".backward(")
    is_expression = is_method and not receiver.isidentifier() and not receiver.endswith("autograd")
    if is_expression and len(receiver) <= _LONGEST_RECEIVER:
        return f"{receiver}.backward()"
    outside_brackets = re.sub(r"\(.*\)", "", name)
    if " " in outside_brackets:
        return f"({name}).backward()"
    return f"{name}.backward()"


def saved_name(saved: events.Saved) -> str:
    """Name a tensor that was saved for backward, by its operation if it has no name of its own."""
    if saved.parameter is not None:
        return saved.parameter.name
    if saved.name:
        return saved.name
    if saved.operation is None:
        return "a saved tensor"
    if saved.is_result:
        return f"the output of {operation_name(saved.operation.name)}"
    return f"an input of {operation_name(saved.operation.name)}"


def operation_name(name: str) -> str:
    """Turn the name of a torch function into words. `__add__` becomes `add`, and `add_` keeps its underscore."""
    if name in _OPERATION_NAMES:
        return _OPERATION_NAMES[name]
    if name.startswith("__"):
        return name.strip("_")
    return name
