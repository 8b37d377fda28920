"""Lists where the probe steps into torch, besides the function mode. Each wrapper does nothing outside a block.

Modules are seen by wrapping `Module.__call__`, since global module hooks would change what torch.compile builds.
"""

from __future__ import annotations

import threading

import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.modules import module as module_hooks
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from autograd_probe.capture.internals.clipping import CLIPS
from autograd_probe.capture.internals.compiled_functions import ANNOUNCING_WRITES
from autograd_probe.capture.internals.nodes import ENGINES, FUNCTION_CLASS, START_GRADIENTS
from autograd_probe.capture.wrappers import building, calls, compiled, updates
from autograd_probe.capture.wrappers.patches import Patches
from autograd_probe.capture.wrappers.recursion import make_room


def install_for_any_block(patches: Patches) -> None:
    """These explain errors and count steps, also in iterations that are not recorded."""
    make_room(patches)
    for owner, name in ENGINES:
        patches.wrap(owner, name, calls.engine)
    for owner, name in START_GRADIENTS:
        patches.wrap(owner, name, calls.start_gradients)
    for owner, name in ANNOUNCING_WRITES:
        patches.wrap(owner, name, updates.announce_writes)
    # Torch is looping over these hooks when steps= runs out, so they have to stay until the block ends.
    patches.hook(register_optimizer_step_pre_hook(updates.before_step))
    patches.hook(register_optimizer_step_post_hook(updates.after_step))
    patches.wrap(torch.autograd.profiler.record_function, "__exit__", updates.leave_region)
    patches.wrap(torch.amp.GradScaler, "step", updates.scaler_step)
    patches.wrap(torch.amp.GradScaler, "unscale_", updates.scaler_method)
    patches.wrap(torch.amp.GradScaler, "update", updates.scaler_method)


def install_for_recording(patches: Patches) -> None:
    patches.wrap(nn.Module, "__call__", calls.call_module)
    patches.wrap(FUNCTION_CLASS, "apply", calls.apply_function, classmethod)
    compiled.install(patches)
    patches.wrap(Optimizer, "zero_grad", updates.zero_grad)
    patches.wrap(nn.Module, "zero_grad", updates.zero_grad)
    for name in ("register_backward_hook", "register_full_backward_hook", "register_full_backward_pre_hook"):
        patches.wrap(nn.Module, name, building.register_backward_hook)
    for cell in CLIPS:
        patches.wrap_in_closure(cell, updates.clip)
    patches.wrap(torch.amp.GradScaler, "get_scale", updates.get_scale)
    patches.wrap(Optimizer, "add_param_group", building.add_param_group)
    patches.wrap(Optimizer, "__init__", building.build_optimizer)
    patches.wrap(nn.Parameter, "__new__", building.rewrap, staticmethod)
    patches.wrap(type(torch.autograd.Variable), "__call__", building.rewrap)
    patches.wrap(torch.inference_mode, "__enter__", calls.enter_inference)
    patches.wrap(torch.inference_mode, "__exit__", calls.leave_inference)
    patches.wrap(torch.autocast, "__enter__", calls.enter_autocast)
    patches.wrap(saved_tensors_hooks, "__enter__", calls.enter_hooks)
    patches.wrap(saved_tensors_hooks, "__exit__", calls.leave_hooks)
    patches.wrap(torch.cuda.CUDAGraph, "replay", calls.replay)
    patches.wrap(threading.Thread, "start", calls.start_thread)
    patches.wrap(threading.Thread, "_bootstrap_inner", calls.run_thread)
    patches.hook(module_hooks.register_module_module_registration_hook(building.attach))
    patches.hook(module_hooks.register_module_parameter_registration_hook(building.attach))
