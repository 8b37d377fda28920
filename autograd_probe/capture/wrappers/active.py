"""How a wrapper finds the parts of the recorder that is running, if one is."""

from __future__ import annotations

from typing import NamedTuple

from torch.compiler import is_compiling

from autograd_probe.capture.checks.bad_starts import BadStarts
from autograd_probe.capture.checks.scaler_faults import ScalerFaults
from autograd_probe.capture.checks.stale_casts import StaleCasts
from autograd_probe.capture.hooks.backward import Engine
from autograd_probe.capture.hooks.clearing import Clearing
from autograd_probe.capture.hooks.clipping import Clipping
from autograd_probe.capture.hooks.compiled_runs import CompiledRuns
from autograd_probe.capture.hooks.construction import Construction
from autograd_probe.capture.hooks.cuda_graphs import CudaGraphs
from autograd_probe.capture.hooks.functions import CustomFunctions
from autograd_probe.capture.hooks.grad_mode import GradMode
from autograd_probe.capture.hooks.modules import Modules
from autograd_probe.capture.hooks.no_grad_calls import NoGradCalls
from autograd_probe.capture.hooks.refusals import Refusals
from autograd_probe.capture.hooks.steps import Steps
from autograd_probe.capture.internals.compilers import compile_context, hide_from_compiler
from autograd_probe.capture.naming.optimizers import Optimizers
from autograd_probe.capture.state.context import Context
from autograd_probe.capture.tracking.hook_lines import HookLines
from autograd_probe.capture.tracking.saves import SavedTensors


class Hooks(NamedTuple):
    """The parts that the wrappers call."""

    context: Context
    engine: Engine
    modules: Modules
    no_grad_calls: NoGradCalls
    functions: CustomFunctions
    steps: Steps
    clearing: Clearing
    clipping: Clipping
    optimizers: Optimizers
    construction: Construction
    grad_mode: GradMode
    saves: SavedTensors
    cuda_graphs: CudaGraphs
    starts: BadStarts
    hook_lines: HookLines
    refusals: Refusals
    scalers: ScalerFaults
    casts: StaleCasts
    compiled_runs: CompiledRuns


active: list[Hooks | None] = [None]  # those of the recorder that has sinks


def hooks_in_block() -> Hooks | None:
    """Return the hooks, unless Dynamo is tracing the caller."""
    if is_compiling():
        return None
    return active[0]


def hooks_if_recording() -> Hooks | None:
    """Return the hooks if what this thread does now is to be recorded."""
    if is_compiling() or compile_context():
        return None
    hooks = active[0]
    if hooks is None or not hooks.context.is_recording or hooks.context.thread.is_paused:
        return None
    return hooks


for _finder in (hooks_in_block, hooks_if_recording):
    hide_from_compiler(_finder.__code__, callees_too=True)
