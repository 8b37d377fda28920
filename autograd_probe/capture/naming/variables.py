"""Finds objects among the variables of running frames. It runs none of the user's code."""

from __future__ import annotations

import collections
import functools
import inspect
import itertools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from autograd_probe.capture import internals, sites
from autograd_probe.source.bindings import passing_names
from autograd_probe.source.lines import Line, Origin

MOST_OBJECTS = 3000  # that are looked into, for each rank of name
SAMPLE = 16
MOST_ITEMS = 512
DEEPEST = 4

ASSIGNED, ELEMENT, PASSING = range(3)  # how a name holds its object, best first
_SNAPSHOT_USERS = frozenset({"locals", "vars", "exec", "eval"})
_ENDS = (Tensor, Optimizer)  # not looked into
_SEQUENCES = (list, tuple, collections.deque)
_BARREN = (str, bytes, int, float, type, types.ModuleType, types.FunctionType, types.MethodType, type(None))


_type_of: Callable[[object], Any] = type  # isinstance() would ask the object, which may run its code


class Variable(NamedTuple):
    rank: int
    name: str
    value: Any
    line: Line | None  # where the frame that has it stands
    spelled: str = "self"


class Found(list[Variable]):
    is_partial = False  # a cap kept the search out of some object


def frames(origins: tuple[Origin, ...], start: types.FrameType | None = None) -> Iterator[types.FrameType]:
    """Innermost first."""
    frame: types.FrameType | None = start or sys._getframe(1)
    for _ in range(2 * sites.DEEPEST):
        if frame is None:
            return
        if sites.code_of(frame).origin in origins:
            yield frame
        frame = frame.f_back


def of_frame(frame: types.FrameType) -> dict[str, Any]:
    code = frame.f_code
    if sys.version_info >= (3, 13) or not code.co_flags & inspect.CO_OPTIMIZED:
        return dict(frame.f_locals)
    # Here f_locals is a snapshot that would keep deleted tensors alive. A function that calls locals() may have it in
    # hand, though pytest's rewritten assertions only glance at it.
    if not _SNAPSHOT_USERS.isdisjoint(code.co_names) and "@pytest_ar" not in code.co_names:
        return {}
    snapshot = frame.f_locals
    found = dict(snapshot)
    if not inspect.isroutine(frame.f_trace):  # a debugger writes the snapshot back, and keeps one anyway
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            snapshot.pop(name, None)
    return found


def nearby(start: types.FrameType | None) -> Iterator[tuple[str, Any, bool]]:
    """The variables of the few innermost functions, and the fields of `self` and of records. True marks a field."""
    for frame in itertools.islice(frames((Origin.USER, Origin.LIBRARY), start), 3):
        for name, value in of_frame(frame).items():
            if name.isidentifier() and not name.startswith("_"):
                yield name, value, False
                if name == "self" or _is_record(_type_of(value)):
                    yield from ((at[1:], item, True) for at, item in parts_of(value) if at[0] == "." and at[1] != "_")


@functools.lru_cache(maxsize=1024)
def _is_record(kind: type) -> bool:
    return kind is types.SimpleNamespace or any(name in vars(kind) for name in ("__dataclass_fields__", "_fields"))


def search(origin: Origin, *, depth: int = DEEPEST) -> Found:
    """Each module, optimizer, tensor and container within reach of those frames, under its best name."""
    queues: list[collections.deque[tuple[str, Any, Line, int]]] = [collections.deque() for _ in range(3)]
    namespaces: dict[int, types.FrameType] = {}
    for frame in reversed(list(frames((origin,)))):
        line, passing = sites.line_of(frame), passing_names(frame.f_code)
        if origin is Origin.USER:
            namespaces.setdefault(id(frame.f_globals), frame)
        if frame.f_code.co_name == "<module>":
            namespaces[id(frame.f_globals)] = frame
        elif frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            for name, value in of_frame(frame).items():
                queues[PASSING if name in passing else ASSIGNED].append((name, value, line, 0))
    for frame in namespaces.values():
        line = sites.line_of(frame)
        passing = passing_names(frame.f_code) if frame.f_code.co_name == "<module>" else frozenset()
        for name, value in list(frame.f_globals.items()):
            if not name.startswith("_") and name not in ("In", "Out"):
                queues[PASSING if name in passing else ASSIGNED].append((name, value, line, 0))
    found: dict[int, Variable] = {}
    is_partial = False
    for rank, queue in enumerate(queues):
        budget = MOST_OBJECTS
        while queue:
            name, value, line, level = queue.popleft()
            if id(value) in found or _is_barren(_type_of(value)) or name.startswith("."):
                continue
            found[id(value)] = Variable(rank, name.removeprefix("self."), value, line, name)
            is_in_reach = level < depth and budget > 0
            parts = parts_of(value) if is_in_reach else []
            is_partial |= len(parts) >= MOST_ITEMS or not (is_in_reach or issubclass(_type_of(value), _ENDS))
            if len(parts) > SAMPLE and parts[0][0][0] == "[" and not _is_sought(parts[0][1]):
                parts = parts[:SAMPLE]  # a data set, or a history
            budget -= len(parts)
            for suffix, item in parts:
                queues[max(rank, ELEMENT if suffix[0] == "[" else ASSIGNED)].append(
                    (name + suffix, item, line, level + 1)
                )
    result = Found(found.values())
    result.is_partial = is_partial
    return result


def _is_sought(value: Any) -> bool:
    kind = _type_of(value)
    return issubclass(kind, (nn.Module, Optimizer)) or (issubclass(kind, Tensor) and value.requires_grad)


def parts_of(value: Any) -> list[tuple[str, Any]]:
    kind = type(value)
    if issubclass(kind, _ENDS):
        return []
    if issubclass(kind, dict):
        items = list(itertools.islice(dict.items(value), MOST_ITEMS))
        return [(f"[{key!r}]" if type(key) in (str, int) else "[...]", item) for key, item in items]
    for sequence in _SEQUENCES:
        if issubclass(kind, sequence):
            elements = list(itertools.islice(sequence.__iter__(value), MOST_ITEMS))
            fields = vars(kind).get("_fields")
            names = [f".{field}" for field in fields] if fields else [f"[{index}]" for index in range(len(elements))]
            return list(zip(names, elements, strict=False))
    skipped = internals.MODULE_FIELDS if issubclass(kind, nn.Module) else ()
    return [(f".{key}", item) for key, item in _attributes(value) if key not in skipped]


def _attributes(value: object) -> list[tuple[str, Any]]:
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return []
    items = list(attributes.items()) if type(attributes) is dict else []
    return [(key, item) for key, item in items if type(key) is str and not key.startswith("__")]


@functools.lru_cache(maxsize=1024)
def _is_barren(kind: type) -> bool:
    package = str(kind.__module__).partition(".")[0]
    return issubclass(kind, _BARREN) or package in ("autograd_probe", "logging", "_pytest", "IPython", "ipykernel")


def names_of(tensor: Tensor) -> list[str]:
    """Every plain variable that holds the tensor now, innermost frame first; else its best name of any kind."""
    names = [
        name
        for frame in frames((Origin.USER,))
        for name, value in of_frame(frame).items()
        if value is tensor and name.isidentifier()
    ]
    return names or [variable.name for variable in search(Origin.USER) if variable.value is tensor]
