"""The one gate to the numbers in a tensor. Reading the wrong kind of tensor doesn't raise: it kills the process.

Whatever looks at values gets its tensor from one of these functions, and works on it under `unnoticed()`. What they
can't read is not checked.
"""

from __future__ import annotations

import collections
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor, UntypedStorage
from torch.nn import Parameter

from autograd_probe.capture.internals.devices import is_capturing
from autograd_probe.capture.internals.tensors import has_own_dispatch, is_partial, local_shard, sparse_values
from autograd_probe.interrupts import let_interrupt_pass

_FLOATS = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
_PLAIN_TYPES = frozenset({Tensor, Parameter})
_kind_of = operator.attrgetter("is_cpu", "is_nested", "dtype")
_PLAIN_KINDS = frozenset((True, False, dtype) for dtype in _FLOATS)
_gradient_kind_of = operator.attrgetter("is_cpu", "layout", "requires_grad", "dtype")
_PLAIN_GRADIENT_KINDS = frozenset((True, torch.strided, False, dtype) for dtype in _FLOATS)
_size_of = operator.attrgetter("nbytes")
_dtype_and_shape = operator.attrgetter("dtype", "shape")


class Batch(NamedTuple):
    positions: list[int]  # among the tensors that were asked about
    numbers: list[Tensor]


def numbers_of(tensor: Tensor | None) -> Tensor | None:
    """Return the tensor's values as a plain, dense tensor of floats without history, or None if they can't be had.

    That is this rank's part of a DTensor, the stored values of a sparse tensor, and both parts of a complex one.
    """
    if tensor is None:
        return None
    if type(tensor) is not Tensor and has_own_dispatch(tensor):  # a wrapper subclass, or a fake tensor
        return numbers_of(local_shard(tensor))
    if tensor.layout is not torch.strided:
        return numbers_of(sparse_values(tensor))
    if not _lies_in_memory(tensor):
        return None
    if tensor.requires_grad or type(tensor) is not Tensor:
        tensor = tensor.detach()
    if tensor.dtype in _FLOATS:
        return tensor
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    return None


def all_numbers_of(tensor: Tensor | None) -> Tensor | None:
    """As `numbers_of`, but only if those have the tensor's norm. A shard hasn't, nor have entries that repeat."""
    if tensor is None or (type(tensor) is not Tensor and is_partial(tensor)):
        return None
    if tensor.layout is torch.sparse_coo and not tensor.is_coalesced():
        if not tensor.is_cpu:  # adding up the repeated entries would wait for the device
            return None
        tensor = tensor.detach().coalesce()
    return numbers_of(tensor)


def numbers_of_each(tensors: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
    """As `numbers_of`, for all gradients or weights of a model."""
    return _without_history(tensors) if _are_plain_on_cpu(tensors) else list(map(numbers_of, tensors))


def batches_of(tensors: Sequence[Tensor | None], *, dense_only: bool = False) -> dict[object, Batch]:
    """As `all_numbers_of`, sorted into batches that one call can read. Use them under `without_history()`.

    A batch has one dtype and device, and on the CPU one shape.
    """
    found: Sequence[Any] = tensors
    if _are_plain_on_cpu(tensors):
        keys: list[object] = list(map(_dtype_and_shape, tensors))
    else:
        if dense_only:
            found = [None if each is None or each.layout is not torch.strided else each for each in tensors]
        found = list(map(all_numbers_of, found))
        keys = list(map(_batch_key, found))
    positions = collections.defaultdict(list)
    for position, key in enumerate(keys):
        positions[key].append(position)
    positions.pop(None, None)
    return {key: Batch(some, list(map(found.__getitem__, some))) for key, some in positions.items()}


def _batch_key(numbers: Tensor | None) -> object:
    if numbers is None:
        return None
    return _dtype_and_shape(numbers) if numbers.is_cpu else (numbers.dtype, numbers.device)


def _without_history(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.detach() if tensor.requires_grad or type(tensor) is Parameter else tensor for tensor in tensors]


def _are_plain_on_cpu(tensors: Sequence[Any]) -> TypeGuard[Sequence[Tensor]]:
    """Whether each is a dense tensor of floats that fills its storage. Asking all at once saves most of the time."""
    if not _PLAIN_TYPES.issuperset(map(type, tensors)) or not _PLAIN_KINDS.issuperset(map(_kind_of, tensors)):
        return False
    try:
        storages = list(map(Tensor.untyped_storage, tensors))
        has_memory = all(map(UntypedStorage.data_ptr, storages))
    except (RuntimeError, ValueError) as error:  # one is sparse, mkldnn, batched, lazy or wrapped by torch.func
        let_interrupt_pass(error)
        return False
    if not has_memory or not all(map(Tensor.is_contiguous, tensors)) or any(map(Tensor.storage_offset, tensors)):
        return False
    sizes = list(map(_size_of, tensors))
    return all(sizes) and sizes == list(map(UntypedStorage.nbytes, storages))


def is_plain_gradient(tensor: Tensor) -> bool:
    """Whether it lies on the CPU, and can be read as it is."""
    return type(tensor) is Tensor and _gradient_kind_of(tensor) in _PLAIN_GRADIENT_KINDS and _lies_in_memory(tensor)


def bytes_of(storage: torch.UntypedStorage) -> Tensor | None:
    """Return a storage as a tensor of bytes, or None if it has no memory."""
    if not _memory_of(storage):
        return None
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def contiguous_copy(tensor: Tensor) -> Tensor | None:
    """Return the elements of a dense tensor of any dtype, without the gaps between them."""
    if has_own_dispatch(tensor) or not _lies_in_memory(tensor):
        return None
    return tensor.detach().contiguous()


def has_lost_its_memory(tensor: Tensor) -> bool:
    """Whether it is an ordinary tensor whose storage has been made too small for it."""
    is_ordinary = tensor.layout is torch.strided and not (
        tensor.is_meta or tensor.is_nested or has_own_dispatch(tensor)
    )
    return is_ordinary and tensor.numel() > 0 and not _lies_in_memory(tensor)


def _lies_in_memory(tensor: Tensor) -> bool:
    """Whether its storage holds all of its elements. FSDP, for one, resizes storages to nothing under live tensors."""
    try:
        size = _memory_of(tensor.untyped_storage())
    except (RuntimeError, ValueError) as error:  # it is batched, lazy, or wrapped by torch.func
        let_interrupt_pass(error)
        return False
    if not size or tensor.is_nested:
        return False
    count = tensor.numel()
    if count and not tensor.is_contiguous():
        count = 1 + sum((length - 1) * stride for length, stride in zip(tensor.size(), tensor.stride(), strict=True))
    return count > 0 and (int(tensor.storage_offset()) + count) * tensor.element_size() <= size


def _memory_of(storage: torch.UntypedStorage) -> int:
    """Return how many bytes can be read from it now. A meta or wrapper tensor's has a size, but no address."""
    device = storage.device.type
    if device != "cpu" and (device == "meta" or is_capturing()):
        return 0
    try:
        return storage.nbytes() if storage.data_ptr() else 0
    except RuntimeError as error:
        let_interrupt_pass(error)
        return 0
