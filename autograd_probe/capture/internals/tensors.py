"""The private attributes of tensors, and the ways to work on a tensor without the program noticing."""

from __future__ import annotations

import contextlib
import operator
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from autograd_probe.capture.internals.features import always, find
from autograd_probe.interrupts import let_interrupt_pass

version_of: Callable[[Tensor], int] = operator.attrgetter("_version")
base_of: Callable[[Tensor], Tensor | None] = operator.attrgetter("_base")
address_of: Callable[[Tensor], int] = operator.attrgetter("_cdata")  # of the C++ tensor, not of its numbers
grad_of: Callable[[Tensor], Tensor | None] = operator.attrgetter("grad")

no_torch_function = find("_C.DisableTorchFunction", "hide its reads from tensor subclasses", contextlib.nullcontext)
_no_torch_dispatch = find("_C._DisableTorchDispatch", "hide its sums from dispatch modes", contextlib.nullcontext)
without_history = find("_C._AutoDispatchBelowAutograd", "read weights quickly", torch.no_grad)
_is_profiling = find("autograd._profiler_enabled", "stay out of profiles", always(False))
_enable_record_function = find("autograd._enable_record_function", "hide its sums from the profiler", always(None))
foreach_norm = find(
    "_foreach_norm",
    "check gradients in one kernel",
    lambda tensors, order, dtype=None: [torch.linalg.vector_norm(each, order, dtype=dtype) for each in tensors],
)
flatten_together = find(
    "_C._nn.flatten_dense_tensors",
    "check small gradients together",
    lambda tensors: torch.cat([each.flatten() for each in tensors]),
)


def unnoticed() -> contextlib.AbstractContextManager[Any]:
    """Return a context whose operators neither a dispatch mode nor the profiler sees."""
    if _is_profiling():
        return _unprofiled_and_undispatched()
    manager: contextlib.AbstractContextManager[Any] = _no_torch_dispatch()
    return manager


@contextlib.contextmanager
def _unprofiled_and_undispatched() -> Iterator[None]:
    with unprofiled(), _no_torch_dispatch():
        yield


class _Hidden(threading.local):
    is_hidden = False  # torch's own flag can't be read


_profiler = _Hidden()


@contextlib.contextmanager
def unprofiled() -> Iterator[None]:
    if _profiler.is_hidden or not _is_profiling():
        yield
        return
    try:
        _profiler.is_hidden = True
        _enable_record_function(False)
        yield
    finally:
        _enable_record_function(True)
        _profiler.is_hidden = False


def has_own_dispatch(tensor: Tensor) -> bool:
    """Whether its class computes in its own way, so that its storage need not hold its values."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def safe_version_of(tensor: Tensor) -> int:
    """Return the version, or -1 for an inference tensor, which has none."""
    if tensor.is_inference():
        return -1
    return tensor._version


def versions_of(tensors: list[Tensor]) -> list[int]:
    try:
        return list(map(version_of, tensors))
    except RuntimeError as error:  # one is an inference tensor
        let_interrupt_pass(error)
        return list(map(safe_version_of, tensors))


def local_shard(tensor: Tensor) -> Tensor | None:
    """Return this rank's part of a DTensor, and None for any other tensor."""
    module = sys.modules.get("torch.distributed.tensor")
    if isinstance(tensor, getattr(module, "DTensor", ())):
        return getattr(tensor, "_local_tensor", None)
    return None


def is_partial(tensor: Tensor) -> bool:
    """Whether it is a DTensor of which other ranks hold other parts."""
    if local_shard(tensor) is None:
        return False
    distributed: Any = tensor
    pairs = zip(distributed.placements, distributed.device_mesh.shape, strict=True)
    return any(ranks > 1 and not placement.is_replicate() for placement, ranks in pairs)


def is_flat_shard(parameter: Tensor) -> bool:
    """Whether FullyShardedDataParallel has flattened it. It looks like any tensor, and may be one rank's part."""
    attributes = vars(parameter)
    return "_fsdp_flattened" in attributes or "_is_flat_param" in attributes


def sparse_values(tensor: Tensor) -> Tensor | None:
    """Return the values that a sparse tensor stores, and None for an opaque layout such as mkldnn's."""
    if tensor.layout is torch.sparse_coo:
        return tensor.detach()._values()
    if tensor.layout in (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc):
        return tensor.detach().values()
    return None


def has_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def hook_table(tensor: Tensor) -> dict[Any, Any] | None:
    """Return the dict in which `register_hook` keeps the tensor's hooks."""
    return tensor._backward_hooks
