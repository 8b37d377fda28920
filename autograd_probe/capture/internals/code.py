"""Tells torch's Python code from everyone else's, and says which part of torch a running frame belongs to."""

from __future__ import annotations

import inspect
import itertools
import os
import sys
from types import CodeType, FrameType
from typing import Any

import torch
from torch import nn

from autograd_probe.source.lines import Stack, TorchPart

_TORCH_FOLDER = os.path.dirname(os.path.realpath(torch.__file__)) + os.sep

# Each entry covers a module, or a package with all that is in it.
_PARTS = {
    "torch": TorchPart.ANY,
    "torch._functorch._aot_autograd": TorchPart.COMPILED_RUNTIME,
    "torch._tensor_str": TorchPart.PRINTING,
    "torch.amp.grad_scaler": TorchPart.GRAD_SCALER | TorchPart.GRADIENT_UPKEEP,
    "torch.distributed": TorchPart.DISTRIBUTED,
    "torch.distributed.fsdp": TorchPart.SHARDING | TorchPart.GRADIENT_UPKEEP,
    "torch.distributed.fsdp.sharded_grad_scaler": TorchPart.GRAD_SCALER,
    "torch.distributed.pipelining": TorchPart.PIPELINE,
    "torch.distributed.tensor": TorchPart.SHARDING,
    "torch.nn": TorchPart.NN,
    "torch.nn.modules.activation": TorchPart.LAYER_WITH_INPLACE,
    "torch.nn.modules.dropout": TorchPart.LAYER_WITH_INPLACE,
    "torch.nn.parallel.distributed": TorchPart.DDP | TorchPart.GRADIENT_UPKEEP,
    "torch.nn.utils.clip_grad": TorchPart.GRADIENT_UPKEEP,
    "torch.nn.utils.prune": TorchPart.WEIGHT_HOOKS,
    "torch.nn.utils.spectral_norm": TorchPart.WEIGHT_HOOKS,
    "torch.nn.utils.weight_norm": TorchPart.WEIGHT_HOOKS,
    "torch.utils._contextlib": TorchPart.CONTEXT_DECORATOR,
    "torch.utils.checkpoint": TorchPart.CHECKPOINT,
}


def _code_within(function: Any) -> list[CodeType]:
    """Return the function's code, and that of the functions defined in it."""
    code = inspect.unwrap(function).__code__
    return [code, *(constant for constant in code.co_consts if isinstance(constant, CodeType))]


_STATE_DICT = _code_within(nn.Module.state_dict)
_DRY_RUNS = ("_forward_metadata_inference", "_backward_metadata_inference")
_SEQUENTIAL = nn.Sequential.forward.__code__
_WRAP_NUMBER = getattr(getattr(torch, "_as_tensor_fullprec", None), "__code__", None)  # for a compiled graph's floats
_SCALE_LOSS = _code_within(torch.amp.GradScaler.scale)


def parts_of_torch(code: CodeType, namespace: dict[str, Any]) -> TorchPart:
    """Return the parts of torch that code with these globals belongs to. That is none for anyone else's code."""
    if _was_generated(code, namespace):
        return TorchPart.ANY
    if not os.path.realpath(code.co_filename).startswith(_TORCH_FOLDER):
        return TorchPart.NONE
    packages = _packages(namespace.get("__name__"))
    parts = TorchPart.ANY
    for package in packages:
        parts |= _PARTS.get(package, TorchPart.NONE)
    if any(code is known for known in _SCALE_LOSS):
        parts &= ~TorchPart.GRADIENT_UPKEEP  # the scaled loss is a part of the graph
    if any(code is known for known in _STATE_DICT):
        parts |= TorchPart.STATE_DICT
    if code is _WRAP_NUMBER:
        parts |= TorchPart.COMPILED_RUNTIME
    if code is _SEQUENTIAL:
        parts |= TorchPart.SEQUENTIAL
    if "torch.distributions" in packages and code.co_name == "sample":
        parts |= TorchPart.SAMPLING
    if "torch.distributed.pipelining" in packages and code.co_name in _DRY_RUNS:
        parts |= TorchPart.DRY_RUN
    return parts


def _packages(module: object) -> list[str]:
    """Return torch, torch.nn and torch.nn.init for the module name torch.nn.init."""
    names = str(module).split(".")
    return [".".join(names[:length]) for length in range(1, len(names) + 1)]


def _was_generated(code: CodeType, namespace: dict[str, Any]) -> bool:
    """Whether FX, Inductor or Dynamo wrote the code."""
    fx_loader = getattr(sys.modules.get("torch.fx.graph_module"), "_loader", None)
    if code.co_filename in getattr(fx_loader, "eval_cache", ()):
        return True
    if "torch._inductor" in _packages(namespace.get("__name__")) and namespace.get("__spec__") is None:
        return True  # Inductor loads what it wrote without Python's import system
    return original_of(code) is not None


def original_of(code: CodeType) -> CodeType | None:
    """If Dynamo runs this code in place of a function's own, return that."""
    originals = getattr(sys.modules.get("torch._dynamo.utils"), "orig_code_map", {})
    original: CodeType | None = originals.get(code)
    return original


def written_code_of(code: CodeType) -> CodeType:
    """Return the function's code as it was written, given a rewrite of it or of its rest after a graph break."""
    code = original_of(code) or code
    cache = getattr(sys.modules.get("torch._dynamo.resume_execution"), "ContinueExecutionCache", None)
    resumed = getattr(cache, "generated_code_metadata", {}).get(code)
    written: CodeType = getattr(resumed, "code", code)
    return written


def is_torchs(definition: object) -> bool:
    """Whether a class or a function was defined in the torch package."""
    return _packages(getattr(definition, "__module__", None))[0] == "torch"


def is_class(candidate: object, module: str, name: str) -> bool:
    """Whether it is that very class. This imports nothing: no class can come from a module that isn't loaded."""
    return candidate is getattr(sys.modules.get(module), name, None)


def function_called(stack: Stack) -> str:
    """Return the name of the in-place function of torch's, such as `clip_grad_norm_`, that the program called."""
    in_torch = itertools.takewhile(lambda line: line.code.torch_parts, stack)
    public = [line.function for line in in_torch if not line.function.startswith("_") and line.function.endswith("_")]
    return next(reversed(public), "")


def restores_grad_mode(stack: Stack) -> bool:
    """Whether grad mode is being set by a context manager that is left. `no_grad` does so by building another one."""
    if stack.line.function == "__init__" and stack.caller is not None:
        stack = stack.caller
    return stack.line.function == "__exit__"


def enters_grad_mode(stack: Stack) -> bool:
    """Whether grad mode is being set by a context manager that is entered, such as `enable_grad`."""
    return stack.line.function == "__enter__"


# The way through a function mode: a function calls `handle_torch_function`, and the mode calls the function again.

HANDLE_TORCH_FUNCTION = torch.overrides.handle_torch_function.__code__


def allow_for_detour(kwargs: dict[str, Any]) -> None:
    """Keep softmax's warning on its line. It counts frames upwards, and the way through a mode has four more."""
    if kwargs.get("_stacklevel", 0) > 3:
        kwargs["_stacklevel"] += 4


# The wrapper that torch puts around each optimizer's `step`, and which runs the step's hooks

_STEP_WRAPPER = _code_within(torch.optim.Optimizer.profile_hook_step)[-1]


def is_step_wrapper(frame: FrameType) -> bool:
    return frame.f_code is _STEP_WRAPPER
