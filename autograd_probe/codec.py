"""Dataclasses to and from JSON values, checked against their annotations."""

import dataclasses
import functools
import math
import types
import typing
from typing import Any, TypeVar

T = TypeVar("T")

_NOUNS = {str: "a string", int: "a whole number", float: "a finite number", bool: "true or false"}


def encode(value: Any) -> Any:
    if isinstance(value, list):
        return [item if type(item) is str else encode(item) for item in value]
    if isinstance(value, dict):
        return {key: encode(item) for key, item in value.items()}
    if dataclasses.is_dataclass(value):
        return {key: encode(item) for key, item in vars(value).items()}
    return value


def decode(kind: type[T], value: object) -> T:
    """Build `kind` from JSON values. Unknown keys are ignored; a ValueError names the key that is wrong."""
    return typing.cast(T, _decode(kind, value, ""))


def _decode(kind: Any, value: Any, where: str) -> Any:
    if kind in _NOUNS:
        if kind is float and type(value) is int and abs(value) < 1e308:
            return float(value)
        if kind is int and type(value) is float and value.is_integer():  # some tools write every number as 1.0
            return int(value)
        _require(type(value) is kind and (kind is not float or math.isfinite(value)), where, _NOUNS[kind])
        return value
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        return None if value is None else _decode(arguments[0], value, where)
    if origin is list:
        _require(isinstance(value, list), where, "a list")
        return [_decode(arguments[0], item, f"{where}[{index}]") for index, item in enumerate(value)]
    _require(isinstance(value, dict), where, "an object")
    if origin is dict:
        return {key: _decode(arguments[1], item, f"{where}[{key!r}]") for key, item in value.items()}
    found = {}
    for name, hint, required in _fields(kind):
        inner = f"{where}.{name}".lstrip(".")
        if name in value:
            found[name] = _decode(hint, value[name], inner)
        elif required:
            raise ValueError(f"{inner} is missing")
    return kind(**found)


@functools.cache
def _fields(kind: Any) -> list[tuple[str, Any, bool]]:
    hints, missing = typing.get_type_hints(kind), dataclasses.MISSING
    return [
        (entry.name, hints[entry.name], entry.default is missing and entry.default_factory is missing)
        for entry in dataclasses.fields(kind)
    ]


def _require(holds: bool, where: str, noun: str) -> None:
    if not holds:
        raise ValueError(f"{where or 'the report'} should be {noun}")
