"""Finds the tensors among the arguments and results of calls, and says where in its storage a tensor lies."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

MOST_ENTRIES = 256  # of a list, that are searched for tensors
_NO_TENSORS = frozenset({int, float, bool, str, slice, type(None), type(...), torch.dtype, torch.device, torch.Size})


class Placement(NamedTuple):
    shape: tuple[int, ...]
    extent: tuple[int, int] | None
    layout: object


def tensors_in(values: Iterable[object]) -> list[Tensor]:
    """Return the tensors among the values, or one level down in a list or tuple."""
    found: list[Tensor] = []
    for value in values:
        kind = type(value)
        if kind is Tensor:
            found.append(value)  # type: ignore[arg-type]
        elif kind in _NO_TENSORS:  # `isinstance` is slow to say no, since Tensor has a metaclass
            continue
        elif isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            is_list_of_numbers = len(value) > 64 and isinstance(value[-1], (int, float))
            if not is_list_of_numbers:
                found += [item for item in value if type(item) not in _NO_TENSORS and isinstance(item, Tensor)]
    return found


def tensors_within(value: object, depth: int = 3) -> list[tuple[str, Tensor]]:
    """Return the tensors in a module's arguments or results, each with the subscripts that lead to it."""
    if isinstance(value, Tensor):
        return [("", value)]
    items: Iterable[tuple[object, object]] = ()
    if depth and isinstance(value, dict):
        items = dict.items(value)
    elif depth and isinstance(value, (list, tuple)):
        items = enumerate(value[:MOST_ENTRIES])
    return [(f"[{key!r}]{path}", tensor) for key, item in items for path, tensor in tensors_within(item, depth - 1)]


def tensors_nested(values: Iterable[object]) -> list[Tensor]:
    """Return the tensors among the first entries of nested lists, such as `torch.tensor` takes."""
    entries = list(values)
    for entry in entries:
        if isinstance(entry, (list, tuple)):
            room = max(MOST_ENTRIES - len(entries), 0)
            entries += entry[:room]
    return [entry for entry in entries if isinstance(entry, Tensor)]


def extent_of(tensor: Tensor) -> tuple[int, int] | None:
    """Return the range of bytes that a tensor covers in its storage, or None if it leaves gaps."""
    if tensor.is_nested or tensor.layout is not torch.strided:
        return None
    if tensor.is_contiguous():
        start = int(tensor.storage_offset()) * tensor.element_size()
        return start, start + tensor.nbytes
    return _extent(tensor.storage_offset(), tensor.size(), tensor.stride(), tensor.element_size())


def _extent(offset: Any, sizes: torch.Size, strides: tuple[int, ...], width: int) -> tuple[int, int] | None:
    start = int(offset) * width
    count = sizes.numel()
    spanned = 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True)) if count else 0
    if spanned > count:
        return None
    return start, start + spanned * width


@functools.lru_cache(maxsize=4096)
def _placement(layout: tuple[Any, torch.Size, tuple[int, ...]], width: int) -> Placement:
    return Placement(tuple(layout[1]), _extent(*layout, width), layout)


def placement_of(tensor: Tensor) -> Placement:
    """Return `shape_of`, `extent_of` and `layout_of` at once, which is much quicker."""
    if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.is_nested or tensor.layout is not torch.strided:
        return Placement(shape_of(tensor), extent_of(tensor), layout_of(tensor))
    return _placement((tensor.storage_offset(), tensor.size(), tensor.stride()), tensor.element_size())


def layout_of(tensor: Tensor) -> object:
    """Return something that is equal for tensors that cover the same elements of a storage."""
    if tensor.is_nested:
        return None
    return tensor.storage_offset(), tensor.size(), tensor.stride()


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    if tensor.is_nested:
        return ()
    return tuple(tensor.size())


def is_differentiable(tensor: Tensor) -> bool:
    """Whether a tensor of this type can have a history at all."""
    return tensor.is_floating_point() or tensor.is_complex()


def dtype_name(tensor: Tensor) -> str:
    return _name_of(tensor.dtype)


@functools.cache
def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
