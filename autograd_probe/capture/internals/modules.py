"""Reads modules through their private tables, since their public methods may run the user's code."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from autograd_probe.capture.internals.functions import Kind, torch_kind
from autograd_probe.source.lines import Stack

CALL_IMPL = getattr(getattr(nn.Module, "_call_impl", None), "__code__", None)  # the frame that calls `forward`
WRAPPER_KEYS = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"})  # hold the real module
PARAMETRIZATION = nn.utils.parametrize.ParametrizationList.__name__  # holds a parameter for its grandparent
BUFFERS = "_buffers"  # the attribute that holds them
MODULE_FIELDS = frozenset(vars(nn.Module()))  # the attributes that every module has

# The forward of each of these plain layers is a single call of that function.
_PLAIN_LAYERS: dict[type, Kind] = {
    nn.Linear: torch_kind("linear"),
    nn.Conv1d: torch_kind("conv1d"),
    nn.Conv2d: torch_kind("conv2d"),
    nn.LayerNorm: torch_kind("layer_norm"),
    nn.BatchNorm1d: torch_kind("batch_norm"),
    nn.BatchNorm2d: torch_kind("batch_norm"),
    nn.ReLU: torch_kind("relu"),
    nn.GELU: torch_kind("gelu"),
    nn.SiLU: torch_kind("silu"),
    nn.Tanh: torch_kind("tanh"),
    nn.Sigmoid: torch_kind("sigmoid"),
    nn.Dropout: torch_kind("dropout"),
}
_GLOBAL_HOOKS = [
    table
    for name, table in vars(nn.modules.module).items()
    if name.startswith(("_global_forward", "_global_backward")) and isinstance(table, dict)
]


def own_parameters(module: nn.Module) -> list[tuple[str, Tensor]]:
    return [(key, tensor) for key, tensor in vars(module).get("_parameters", {}).items() if tensor is not None]


def own_buffers(module: nn.Module) -> list[tuple[str, Tensor]]:
    return [(key, tensor) for key, tensor in vars(module).get("_buffers", {}).items() if tensor is not None]


def own_children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    return [(key, child) for key, child in vars(module).get("_modules", {}).items() if child is not None]


def kind_of_layer(module: nn.Module) -> Kind | None:
    """Return the one operation of a plain layer. A subclass is none, nor is a class whose forward has been replaced."""
    kind = _PLAIN_LAYERS.get(type(module))
    if kind is None:
        return None
    # A replacement may have copied the original's `__module__`, but it has globals of its own.
    namespace = getattr(type(module).forward, "__globals__", None)
    if namespace is not vars(sys.modules[type(module).__module__]):
        return None
    return kind


def arguments_of_layer(layer: nn.Module, x: object) -> tuple[object, ...] | None:
    """Return all that a plain layer computes from, or None if a hook or an attribute may make it do anything else."""
    state = vars(layer)
    if state["_forward_hooks"] or state["_forward_pre_hooks"] or any(_GLOBAL_HOOKS):
        return None
    if state["_backward_hooks"] or state["_backward_pre_hooks"]:
        return None
    if "forward" in state or "weight" in state or "bias" in state or state.get("inplace"):
        return None
    parameters, buffers = state["_parameters"], state["_buffers"]
    if buffers:
        statistics = buffers.get("running_mean"), buffers.get("running_var")
        return x, parameters.get("weight"), parameters.get("bias"), *statistics
    if parameters:  # the forward uses no other that the program has put there
        return x, parameters.get("weight"), parameters.get("bias")
    return (x,)


def is_opaque(module: nn.Module) -> bool:
    """Whether the module is compiled or scripted, so that its operations run where no mode sees them."""
    return is_compiled_module(module) or isinstance(module, torch.jit.ScriptModule)


def is_compiled_module(module: nn.Module) -> bool:
    state = vars(module)
    return "_orig_mod" in state.get("_modules", ()) or bool(state.get("_compiled_call_impl"))


def is_traced_whole(ddp: nn.Module) -> bool:
    """Whether Dynamo traces DDP's own forward and reduction, so that neither is seen to run."""
    return bool(vars(ddp).get("_use_python_reducer"))


def has_fast_path(module: nn.Module) -> bool:
    """Whether the module takes a fused kernel in evaluation, but only while no function mode is on."""
    return isinstance(module, (nn.MultiheadAttention, nn.TransformerEncoder, nn.TransformerEncoderLayer))


def is_fully_sharded(module: nn.Module) -> bool:
    """Whether `fully_shard` has been applied to the module, which then swaps its parameters around each forward."""
    return isinstance(module, getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ()))


@contextlib.contextmanager
def modules_restored(modules: list[nn.Module]) -> Iterator[None]:
    """Undo what running these modules' forward again does to their buffers and plain attributes."""
    tables = [table for module in modules for table in (vars(module), module._buffers) if type(table) is dict]
    entries_before = [dict(table) for table in tables]
    buffers = [buffer for module in modules for _, buffer in own_buffers(module)]
    values_before = [buffer.detach().clone() for buffer in buffers]
    try:
        yield
    finally:
        for table, entries in zip(tables, entries_before, strict=True):
            table.update(entries)
        for buffer, value in zip(buffers, values_before, strict=True):
            buffer.data.copy_(value)  # through .data, so that graphs that saved the buffer stay valid


def is_constructor(attachment: Stack) -> bool:
    """Tell whether a module's `__init__` attached a parameter. A loader may do so too, in place of the first one."""
    callers = (line.function for line in attachment if line.function not in ("register_parameter", "__setattr__"))
    return next(callers, "") == "__init__"
