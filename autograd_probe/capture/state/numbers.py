"""The one gate to the numbers in a tensor. Reading the wrong kind of tensor doesn't raise: it kills the process.

Whatever looks at values gets its tensor from one of these functions, and works on it under `unnoticed()`. What they
can't read is not checked.
"""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, UntypedStorage
from torch.nn import Parameter

from autograd_probe.capture.internals.devices import is_capturing
from autograd_probe.capture.internals.tensors import has_own_dispatch, is_partial, local_shard, sparse_values
from autograd_probe.interrupts import let_interrupt_pass

_FLOATS = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
_PLAIN_TYPES = frozenset({Tensor, Parameter})
_gradient_kind_of = operator.attrgetter("is_cpu", "layout", "requires_grad", "dtype")
_PLAIN_GRADIENT_KINDS = frozenset((True, torch.strided, False, dtype) for dtype in _FLOATS)
_form_of = operator.attrgetter("is_cpu", "dtype", "shape")
_Key = TypeVar("_Key")


class Form(NamedTuple):
    is_cpu: bool
    dtype: torch.dtype
    shape: torch.Size

    @property
    def float_bytes(self) -> int:
        """It is 0 for anything but floats on the CPU."""
        return self.shape.numel() * self.dtype.itemsize if self.is_cpu and self.dtype in _FLOATS else 0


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
    if plain_positions(tensors) is None:
        return list(map(numbers_of, tensors))
    return _without_history(tensors)


def batches_of(tensors: Sequence[Tensor | None], *, dense_only: bool = False) -> dict[object, Batch]:
    """As `all_numbers_of`, sorted into batches that one call can read. Use them under `without_history()`.

    A batch has one dtype and device, and on the CPU one shape.
    """
    positions = plain_positions(tensors)
    if positions is not None:
        return _batches_at(positions, tensors)
    if dense_only:
        tensors = [None if each is None or each.layout is not torch.strided else each for each in tensors]
    return batched(list(map(all_numbers_of, tensors)))


def batched(found: Sequence[Tensor | None]) -> dict[object, Batch]:
    """As `batches_of`, for what has passed the gate."""
    return _batches_at(_positions_by_key(map(_batch_key, found)), found)


def _batches_at(positions: Mapping[Any, list[int]], found: Sequence[Any]) -> dict[object, Batch]:
    return {key: Batch(some, list(map(found.__getitem__, some))) for key, some in positions.items()}


def _positions_by_key(keys: Iterable[_Key | None]) -> Mapping[_Key, list[int]]:
    positions = collections.defaultdict(list)
    for position, key in enumerate(keys):
        if key is not None:
            positions[key].append(position)
    return positions


def _batch_key(numbers: Tensor | None) -> object:
    if numbers is None:
        return None
    return _form_of(numbers) if numbers.is_cpu else (numbers.dtype, numbers.device)


def _without_history(tensors: Sequence[Any]) -> list[Tensor]:
    return [tensor.detach() if tensor.requires_grad or type(tensor) is Parameter else tensor for tensor in tensors]


def plain_positions(tensors: Sequence[Any]) -> Mapping[Form, list[int]] | None:
    """If each is a dense tensor of floats on the CPU that fills its storage, return their positions by form.

    Asking all at once saves most of the time.
    """
    if not _PLAIN_TYPES.issuperset(map(type, tensors)):
        return None
    try:
        positions, sizes = _positions_and_sizes(tuple(map(_form_of, tensors)))
        return positions if all(sizes) and _fill_their_storages(tensors, sizes) else None
    except (RuntimeError, TypeError, ValueError) as error:  # one is sparse, nested, mkldnn, symbolic or torch.func's
        let_interrupt_pass(error)
        return None


def may_all_have(form: Form, tensors: Sequence[Any]) -> bool:
    """Whether the first has that form, and each fills as much memory. Read them only by a call that compares shapes.

    Like such a call, it raises for one that is sparse or has no storage.
    """
    sizes = [form.float_bytes] * len(tensors)
    are_plain = _PLAIN_TYPES.issuperset(map(type, tensors))
    return are_plain and _form_of(tensors[0]) == form and _fill_their_storages(tensors, sizes)


@functools.lru_cache(maxsize=8)  # a model's gradients and weights have the same forms at each step
def _positions_and_sizes(found: tuple[tuple[Any, ...], ...]) -> tuple[Mapping[Form, list[int]], list[int]]:
    forms = [Form(*each) for each in found]
    return _positions_by_key(forms), [form.float_bytes for form in forms]


def _fill_their_storages(tensors: Sequence[Tensor], sizes: list[int]) -> bool:
    storages = list(map(Tensor.untyped_storage, tensors))
    if not all(map(UntypedStorage.data_ptr, storages)) or sizes != list(map(UntypedStorage.nbytes, storages)):
        return False
    return all(map(Tensor.is_contiguous, tensors)) and not any(map(Tensor.storage_offset, tensors))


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
