"""The nodes of the autograd graph, their saved tensors, and the entry points of the engine that runs them."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autograd_probe.capture.internals.compilers import hide_from_compiler
from autograd_probe.capture.internals.features import always, find
from autograd_probe.capture.internals.tensors import safe_version_of
from autograd_probe.interrupts import let_interrupt_pass

Node = Any  # graph nodes have no common base class

ACCUMULATE_GRAD = find("_C._functions.AccumulateGrad", "see which parameters a loss reaches")
grad_fn_of: Callable[[Tensor], Node] = operator.attrgetter("grad_fn")  # torch's annotations have `metadata` wrong
running_node: Callable[[], Node] = find("_C._current_autograd_node", "follow terms into checkpoints", always(None))

# Each thread numbers the nodes that it makes.
sequence_number: Callable[[Node], int] = operator.methodcaller("_sequence_nr")
next_sequence_number: Callable[[], int] = find(
    "autograd._get_sequence_nr", "tell the lines of an operation's inner nodes", itertools.count().__next__
)


def safe_grad_fn_of(tensor: Tensor) -> Node:
    """Return the grad_fn, or None for a view whose grad_fn torch refuses to rebuild."""
    try:
        return tensor.grad_fn
    except RuntimeError as error:
        let_interrupt_pass(error)
        return None


def result_count(node: Node) -> int:
    """Return how many results the node's operation had."""
    return len(node._input_metadata)


def lacks_derivative(tensor: Tensor) -> bool:
    """Whether its node is one that only raises. Those take no sequence number."""
    return type(safe_grad_fn_of(tensor)).__name__ in ("NotImplemented", "Error")


# The engine

ENGINES: list[tuple[Any, str]] = []  # the modules through which backward() and grad() reach it, with its name there
if find("autograd._engine_run_backward", "see backward()"):
    ENGINES.append((torch.autograd, "_engine_run_backward"))
if find("autograd.graph._engine_run_backward", "see backward() in compiled code"):
    ENGINES.append((torch.autograd.graph, "_engine_run_backward"))

START_GRADIENTS: list[tuple[Any, str]] = []  # the function that checks or makes the gradients that it starts from
if find("autograd._make_grads", "explain a loss that is no scalar"):
    START_GRADIENTS.append((torch.autograd, "_make_grads"))


class EngineArguments(NamedTuple):
    """What the engine is asked to do. Outputs and inputs are tensors or GradientEdges."""

    outputs: tuple[Any, ...]
    grad_outputs: tuple[Tensor | None, ...]
    retain_graph: bool
    create_graph: bool
    inputs: tuple[Any, ...]
    accumulate_grad: bool  # True for backward(), and False for grad()


def engine_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> EngineArguments:
    outputs, grad_outputs, retain_graph, create_graph, inputs = args[:5]
    accumulate_grad = kwargs.get("accumulate_grad", len(args) > 6 and args[6])
    return EngineArguments(outputs, grad_outputs, bool(retain_graph), create_graph, inputs, bool(accumulate_grad))


# Custom Functions

_APPLY: Any = vars(torch.autograd.Function)["apply"]
FUNCTION_CLASS: Any = torch.autograd.Function  # the class whose `apply` the probe wraps
if isinstance(_APPLY, classmethod):
    # While `Function.apply` is Python, the class below it also sees calls through an alias that was bound earlier.
    FUNCTION_CLASS = torch.autograd.Function.__mro__[1]


def own_apply(function: type) -> Callable[..., Any]:
    """Return torch's `apply` for a custom Function, where the attribute would give the probe's wrapper."""
    if FUNCTION_CLASS is torch.autograd.Function:
        found: Callable[..., Any] = _APPLY.__get__(None, function)
    else:
        found = getattr(super(FUNCTION_CLASS, function), "apply")  # noqa: B009 (mypy can't follow this super)
    return found


hide_from_compiler(own_apply.__code__, callees_too=True)


def function_of(node: Node) -> type | None:
    """Return the custom Function that made the node, if one did."""
    return getattr(node, "_forward_cls", None)


# Saved tensors. A node keeps each in a slot, such as `self` or `result`.


def saved_slots(node: Node) -> tuple[str, ...]:
    node_type: Any = type(node)
    return _slots_of(node_type)


@functools.lru_cache(maxsize=2048)
def _slots_of(node_type: Any) -> tuple[str, ...]:
    return tuple(name.removeprefix("_raw_saved_") for name in dir(node_type) if name.startswith("_raw_saved_"))


def raw_saved(node: Node, slot: str) -> list[Any]:
    """Return torch's SavedTensor objects in a slot, without unpacking them."""
    try:
        raw = getattr(node, f"_raw_saved_{slot}")
    except RuntimeError as error:  # lists of tensors raise once they are freed
        let_interrupt_pass(error)
        return []
    if isinstance(raw, tuple):
        return list(raw)
    return [raw]


def is_hooked(raw: Any) -> bool:
    """Whether unpacking a SavedTensor would run someone's saved-tensor hook."""
    return getattr(raw, "unpack_hook", None) is not None


def unpack(node: Node, slot: str) -> list[Tensor]:
    """Return the tensors in a slot, or raise what backward would. This runs unpack hooks, so check for those first."""
    attribute = "saved_tensors" if function_of(node) else f"_saved_{slot}"
    saved = getattr(node, attribute)
    if not isinstance(saved, tuple):
        saved = (saved,)
    return [tensor for tensor in saved if tensor is not None]


def modified_tensor(raw: Any, message: str, version: int | None = None) -> Tensor | None:
    """Return the tensor in a SavedTensor that refuses to unpack with `message`, unless it is at another version."""
    found: list[Any] = []

    def raise_again(_: object) -> Tensor:
        raise RuntimeError(message)

    if hasattr(type(raw), "data"):
        found.append(raw.data)
    else:
        # An older torch hands the tensor only to a pack hook. The unpack hook keeps the slot failing as it did.
        with contextlib.suppress(RuntimeError):
            raw.register_hooks(found.append, raise_again)
    if not found:
        return None
    tensor = found.pop()  # the slot keeps the hook, and with it the list
    if isinstance(tensor, Tensor) and version in (None, safe_version_of(tensor)):
        return tensor
    return None
