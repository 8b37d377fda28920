"""What the probe knows of `torch.distributed`. Nothing here imports a part of it, or starts a collective."""

from __future__ import annotations

import inspect
import itertools
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from autograd_probe.capture.internals.functions import FILLING_COLLECTIVES
from autograd_probe.capture.internals.nodes import ACCUMULATE_GRAD, Node, safe_grad_fn_of
from autograd_probe.source.lines import Origin, Stack


def has_other_ranks() -> bool:
    distributed = torch.distributed
    return distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1


def collective_called(stack: Stack) -> str:
    """Return the outermost of torch's own collectives on the stack. Old names call the new ones."""
    in_torch = itertools.takewhile(lambda line: line.origin in (Origin.TORCH, Origin.PYTHON), stack)
    names = [line.function for line in in_torch if line.function in FILLING_COLLECTIVES]
    return next(reversed(names), "")


def object_being_gathered(frame: FrameType | None) -> object:
    """If the frame runs inside `all_gather_object`, return what this rank has given to that."""
    gather = inspect.unwrap(torch.distributed.all_gather_object).__code__
    while frame is not None and frame.f_code is not gather:
        frame = frame.f_back
    return frame and frame.f_locals.get("obj")


def gathered_parameters(module: Any) -> Iterator[tuple[nn.Module, str, Tensor]]:
    """Yield what `fully_shard` puts in place of the module's parameters for a forward, each with its place."""
    state = module._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    for group in filter(None, groups):
        for parameter in group.fsdp_params:
            if hasattr(parameter, "_unsharded_param"):  # it is made in the first forward
                place = parameter._module_info
                yield place.module, place.param_name, parameter._unsharded_param


# FullyShardedDataParallel joins the parameters of a unit into one flat parameter, and computes with views of that.


class Piece(NamedTuple):
    """One of the parameters that went into a flat one."""

    module: nn.Module
    key: str
    shape: torch.Size


def flat_parameter_of(module: nn.Module) -> Tensor | None:
    """Return the flat parameter if the module is a FullyShardedDataParallel that has one."""
    if isinstance(module, getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", ())):
        return getattr(vars(module).get("_handle"), "flat_param", None)
    return None


def pieces_of(flat: Any) -> list[Piece | None]:
    """Return what each result of the flat parameter's `split` stands for. None is padding."""
    pieces: list[Piece | None] = []
    places = zip(flat._param_infos, flat._shapes, strict=True)
    for is_padding in flat._is_padding_mask:
        if is_padding:
            pieces.append(None)
        else:
            place, shape = next(places)
            pieces.append(Piece(place.module, place.param_name, shape))
    return pieces


def originals_of(flat: Any) -> list[Tensor]:
    """Return the parameters that the optimizer gets with `use_orig_params=True`, one for each piece."""
    return flat._params or []


def split_behind(view: Tensor) -> tuple[Node, int] | None:
    """For a view of a flat parameter, return the node of the `split`, and which of its results the view is from."""
    node, result = safe_grad_fn_of(view), view.output_nr
    while node is not None and node.next_functions:
        child, child_result = node.next_functions[0]
        if type(child) is ACCUMULATE_GRAD:
            return (node, result) if type(node).__name__.startswith("SplitWithSizes") else None
        node, result = child, child_result
    return None
