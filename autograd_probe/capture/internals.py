"""Every private name of torch's that the probe uses. Features are probed for; versions are never compared."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, SimpleNamespace
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

Node = Any  # graph nodes have no common base class
LOST: list[str] = []  # what this torch doesn't let the probe do


def _find(path: str, feature: str, fallback: Any = None) -> Any:
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        LOST.append(f"this torch has no torch.{path}, so the probe can't {feature}")
        return fallback


def _always(value: object) -> Callable[..., Any]:
    return lambda *_: value


def _patch_point(owner: str, name: str, feature: str) -> list[tuple[Any, str]]:
    return [(operator.attrgetter(owner)(torch), name)] if _find(f"{owner}.{name}", feature) else []


# Tensors

version_of: Callable[[Tensor], int] = operator.attrgetter("_version")
base_of: Callable[[Tensor], Tensor | None] = operator.attrgetter("_base")
grad_fn_of: Callable[[Tensor], Node] = operator.attrgetter("grad_fn")  # torch's annotations have `metadata` wrong
address_of: Callable[[Tensor], int] = operator.attrgetter("_cdata")
unobserved = _find("_C.DisableTorchFunction", "hide its reads from tensor subclasses", contextlib.nullcontext)
undispatched = _find("_C._DisableTorchDispatch", "hide its sums from dispatch modes", contextlib.nullcontext)
norms_of = _find("_foreach_norm", "check gradients in one kernel", lambda ts, order: [t.norm(order) for t in ts])


flattened = _find(
    "_C._nn.flatten_dense_tensors", "check small gradients together", lambda ts: torch.cat([t.flatten() for t in ts])
)


is_batched = _find("_C._functorch.is_legacy_batchedtensor", "tell batched gradients from others", _always(False))


def safe_version_of(tensor: Tensor) -> int:
    return -1 if tensor.is_inference() else tensor._version


def versions_of(tensors: list[Tensor]) -> list[int]:
    try:
        return list(map(version_of, tensors))
    except RuntimeError:
        return list(map(safe_version_of, tensors))


def local_shard(tensor: Tensor) -> Tensor | None:
    return getattr(tensor, "_local_tensor", None) if type(tensor).__name__ == "DTensor" else None


def sparse_values(tensor: Tensor) -> Tensor:
    return tensor._values()


@contextlib.contextmanager
def emptied(tables: list[dict[Any, Any]]) -> Iterator[None]:
    kept = [(table, dict(table)) for table in tables]
    try:
        for table in tables:
            table.clear()
        yield
    finally:
        for table, entries in kept:
            table.update(entries)


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def hook_table(tensor: Tensor) -> dict[Any, Any] | None:
    return tensor._backward_hooks


@contextlib.contextmanager
def modules_restored(modules: list[nn.Module]) -> Iterator[None]:
    """Undo what running these modules' forward again does to their buffers and plain attributes."""
    tables = [
        (table, dict(table)) for module in modules for table in (vars(module), module._buffers) if type(table) is dict
    ]
    values = [(buffer, buffer.detach().clone()) for module in modules for _, buffer in own_buffers(module)]
    try:
        yield
    finally:
        for table, entries in tables:
            table.update(entries)
        for buffer, value in values:
            buffer.data.copy_(value)  # through .data, so that graphs that saved the buffer stay valid


# The graph

next_sequence_number: Callable[[], int] = _find(
    "autograd._get_sequence_nr",
    "tell the lines of an operation's inner nodes",
    functools.partial(next, iter(range(2**62))),
)
running_node: Callable[[], Node] = _find("_C._current_autograd_node", "follow terms into checkpoints", _always(None))
ACCUMULATOR = _find("_C._functions.AccumulateGrad", "see which parameters a loss reaches")
ENGINES = [
    *_patch_point("autograd", "_engine_run_backward", "see backward()"),
    *_patch_point("autograd.graph", "_engine_run_backward", "see backward() in compiled code"),
]
# While `Function.apply` is Python, the class below it also sees calls through an alias that was bound earlier.
_APPLY: Any = vars(torch.autograd.Function)["apply"]
FUNCTION_CLASS: Any = torch.autograd.Function.__mro__[1] if isinstance(_APPLY, classmethod) else torch.autograd.Function


def own_apply(function: type) -> Callable[..., Any]:
    """Torch's, in place of the probe's."""
    if FUNCTION_CLASS is torch.autograd.Function:
        found: Callable[..., Any] = _APPLY.__get__(None, function)
    else:
        found = getattr(super(FUNCTION_CLASS, function), "apply")  # noqa: B009 (mypy can't follow this super)
    return found


def made_by(tensor: Tensor) -> Node:
    """Its grad_fn, or None for a view whose grad_fn torch refuses to rebuild."""
    try:
        return tensor.grad_fn
    except RuntimeError:
        return None


sequence_number: Callable[[Node], int] = operator.methodcaller("_sequence_nr")


PASSING_FUNCTIONS = frozenset({"_DDPSink", "RegisterPostBackwardFunction"})  # result i is just tensor argument i


def function_of(node: Node) -> type | None:
    """The custom Function that made the node."""
    return getattr(node, "_forward_cls", None)


def saved_slots(node: Node) -> tuple[str, ...]:
    kind: Any = type(node)
    return _slots_of(kind)


@functools.lru_cache(maxsize=2048)
def _slots_of(kind: Any) -> tuple[str, ...]:
    return tuple(name.removeprefix("_raw_saved_") for name in dir(kind) if name.startswith("_raw_saved_"))


def raw_saved(node: Node, slot: str) -> list[Any]:
    try:
        raw = getattr(node, f"_raw_saved_{slot}")
    except RuntimeError:  # lists of tensors raise once they are freed
        return []
    return list(raw) if isinstance(raw, tuple) else [raw]


def is_hooked(raw: Any) -> bool:
    return getattr(raw, "unpack_hook", None) is not None


def unpack(node: Node, slot: str) -> list[Tensor]:
    """Raises what backward would. Runs unpack hooks, so not for nodes that have any."""
    value = node.saved_tensors if function_of(node) else getattr(node, f"_saved_{slot}")
    return [tensor for tensor in (value if isinstance(value, tuple) else [value]) if tensor is not None]


def spoiled_tensor(raw: Any, message: str, version: int) -> Tensor | None:
    """The tensor in a slot that refuses to unpack."""
    if hasattr(type(raw), "data"):
        return raw.data if isinstance(raw.data, Tensor) and safe_version_of(raw.data) == version else None
    handed: list[Tensor] = []

    def raise_again(_: object) -> Tensor:
        raise RuntimeError(message)

    with contextlib.suppress(RuntimeError):
        raw.register_hooks(handed.append, raise_again)
    return handed.pop() if handed and safe_version_of(handed[0]) == version else None


# Saved-tensor hooks

CHECKPOINT_HOOKS = _find("utils.checkpoint._checkpoint_hook", "look inside checkpoints", type(None))
RECOMPUTATION_HOOKS = _find("utils.checkpoint._recomputation_hook", "look inside recomputations", type(None))


def checkpoint_call(variables: dict[str, Any]) -> tuple[tuple[Any, ...], bool]:
    """From the variables of the frame that enters a checkpoint: its inputs, and whether it is selective."""
    plain = torch.utils.checkpoint.noop_context_fn
    return variables.get("args", ()), variables.get("context_fn", plain) is not plain


# Function modes

mode_count: Callable[[], int] = _find("_C._len_torch_function_stack", "see operations")
_pop_mode: Callable[[], Any] = _find("_C._pop_torch_function_stack", "see operations")
_push_mode: Callable[[Any], None] = _find("_C._push_on_torch_function_stack", "see operations")
_mode_at: Callable[[int], Any] = _find("_C._get_function_stack_at", "see operations")
if None in (mode_count, _pop_mode, _push_mode, _mode_at):  # a mode that can't be taken off must not be put on
    mode_count, _push_mode = _always(0), _always(None)
HANDLER_CODE = torch.overrides.handle_torch_function.__code__
PROFILER_FUNCTIONS = "_record_function"  # how their names start


def allow_for_detour(kwargs: dict[str, Any]) -> None:
    """Softmax's warning counts frames from inside the function, which the way through a mode has four more of."""
    if kwargs.get("_stacklevel", 0) > 3:
        kwargs["_stacklevel"] += 4


def mode_depth(mode: TorchFunctionMode) -> int | None:
    for depth in range(mode_count()):
        if _mode_at(depth) is mode:
            return depth
    return None


def remove_mode(mode: TorchFunctionMode) -> int | None:
    """Take this thread's stack of modes apart down to `mode`, and say where that was."""
    if mode_count() == 1 and _mode_at(0) is mode:
        _pop_mode()
        return 0
    depth = mode_depth(mode)
    if depth is not None:
        above = [_pop_mode() for _ in range(mode_count() - depth)]
        for other in above[-2::-1]:
            _push_mode(other)
    return depth


def insert_mode(mode: TorchFunctionMode, depth: int | None = None) -> bool:
    """At `depth` or on top; never below the mode of `torch.set_default_device`, which insists on the bottom."""
    count = mode_count()
    if not count:
        _push_mode(mode)
        return True
    if mode_depth(mode) is not None:
        return False
    if (
        depth == 0
        and count
        and _mode_at(0) is getattr(getattr(torch, "_GLOBAL_DEVICE_CONTEXT", None), "device_context", 0)
    ):
        depth = 1
    above = [_pop_mode() for _ in range(0 if depth is None else count - depth)]
    for each in (mode, *reversed(above)):
        _push_mode(each)
    return True


# Tracers and compilers

dispatch_modes: Callable[[], int] = _find(
    "_C._len_torch_dispatch_stack", "hide measure=True from dispatch modes", _always(0)
)
transform_level: Callable[[], int | None] = _find(
    "_C._functorch.maybe_current_level", "step aside for torch.func", _always(None)
)
tracing_state: Callable[[], object] = _find("_C._get_tracing_state", "step aside for torch.jit.trace", _always(None))
_compiler_state = _find("_guards._TLS", "tell when torch compiles", SimpleNamespace())
_frames = _find("_C._dynamo.eval_frame", "keep torch.compile out of its own code")


def compile_context() -> object:
    """On torch 2.8, `is_compiling()` is false while the backend traces. `try_get()` would raise inside, at a cost."""
    return _compiler_state.__dict__.get("compile_context")


def hide_from_compiler(code: CodeType, *, callees_too: bool) -> None:
    if _frames is not None and hasattr(_frames, "set_code_exec_strategy"):
        skip, default = _frames._FrameAction.SKIP, _frames._FrameAction.DEFAULT
        _frames.set_code_exec_strategy(code, _frames._FrameExecStrategy(skip, skip if callees_too else default))


# Modules

CALL_CODE = getattr(getattr(nn.Module, "_call_impl", None), "__code__", None)
WRAPPER_KEYS = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})
MODULE_FIELDS = frozenset(vars(nn.Module()))


def own_parameters(module: nn.Module) -> list[tuple[str, Tensor]]:
    return [(key, tensor) for key, tensor in vars(module).get("_parameters", {}).items() if tensor is not None]


def own_buffers(module: nn.Module) -> list[tuple[str, Tensor]]:
    return [(key, tensor) for key, tensor in vars(module).get("_buffers", {}).items() if tensor is not None]


def own_children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    return [(key, child) for key, child in vars(module).get("_modules", {}).items() if child is not None]


_GLOBAL_HOOKS = [
    table
    for name, table in vars(nn.modules.module).items()
    if name.startswith(("_global_forward", "_global_backward")) and isinstance(table, dict)
]


def arguments_of_layer(layer: nn.Module, x: object) -> tuple[object, ...] | None:
    """All that a plain layer computes from; None if hooks or a changed attribute may make it do anything else."""
    state = vars(layer)
    if (
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
    ):
        return None
    if any(_GLOBAL_HOOKS) or "forward" in state or "weight" in state or "bias" in state or state.get("inplace"):
        return None
    buffers = state["_buffers"]
    statistics = (buffers.get("running_mean"), buffers.get("running_var")) if buffers else ()
    return x, *state["_parameters"].values(), *statistics


def is_opaque(module: nn.Module) -> bool:
    """Whether its operations run where no mode sees them."""
    compiled = "_orig_mod" in vars(module).get("_modules", ()) or vars(module).get("_compiled_call_impl")
    return bool(compiled) or isinstance(module, torch.jit.ScriptModule)


def is_step_region(region: object, frame: FrameType) -> bool:
    return str(getattr(region, "name", "")).startswith("Optimizer.step#") and frame.f_code.co_name == "wrapper"


for _function in (own_apply, compile_context):
    hide_from_compiler(_function.__code__, callees_too=True)
