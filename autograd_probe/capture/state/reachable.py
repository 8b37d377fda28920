"""Finds the tensors in a module's arguments and results, also those in objects such as a cache of keys and values."""

from __future__ import annotations

import types

from torch import Tensor, nn

MOST_VALUES = 1024
_PLAIN = frozenset({int, float, bool, str, type(None)})
_NOT_SEARCHED = (nn.Module, type, types.ModuleType, types.FunctionType, types.MethodType)


def reachable_tensors(*roots: object) -> list[Tensor] | None:
    """Return them breadth first, or None if there is too much to search. It runs none of the program's code."""
    found: list[Tensor] = []
    values = list(roots)
    seen: set[int] = set()
    for value in values:
        kind = type(value)
        if kind in _PLAIN:
            continue
        if issubclass(kind, Tensor):
            found.append(value)  # type: ignore[arg-type]
        elif id(value) not in seen:
            seen.add(id(value))
            values += _members(value, kind)
            if len(values) > MOST_VALUES:
                return None
    return found


def _members(value: object, kind: type) -> list[object]:
    for sequence in (tuple, list):
        if issubclass(kind, sequence):
            return sequence.__getitem__(value, slice(MOST_VALUES + 1))  # type: ignore[call-overload, no-any-return]
    if issubclass(kind, dict):
        return list(dict.values(value))  # type: ignore[arg-type]
    if kind.__dictoffset__ and not issubclass(kind, _NOT_SEARCHED):
        return list(object.__getattribute__(value, "__dict__").values())
    return []
