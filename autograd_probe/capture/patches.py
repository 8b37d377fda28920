"""Replaces attributes of torch's classes, and puts them back."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from autograd_probe.capture import internals

Function = Callable[..., Any]
_MISSING = object()


class Patches:
    """Undone in reverse order, also if an interrupt came halfway through."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []

    def __bool__(self) -> bool:
        return bool(self._undo)

    def wrap(self, owner: Any, name: str, wrapper: Callable[[Function], Function], kind: Any = None) -> None:
        old = vars(owner).get(name, _MISSING)
        new = _wrapped(wrapper, getattr(owner, name) if kind is not classmethod else None, kind)

        def undo() -> None:
            if vars(owner).get(name) is new:  # else someone has wrapped ours, which must stay for their sake
                delattr(owner, name) if old is _MISSING else setattr(owner, name, old)

        self._undo.append(undo)
        setattr(owner, name, new)

    def hook(self, handle: Any) -> None:
        self._undo.append(handle.remove)

    def undo(self) -> None:
        while self._undo:
            self._undo[-1]()
            self._undo.pop()


@functools.lru_cache(maxsize=64)
def _wrapped(wrapper: Callable[[Any], Function], original: Function | None, kind: Any) -> Any:
    """The same function for each block, so that torch.compile's guards still hold."""
    function = wrapper(original)
    internals.hide_from_compiler(function.__code__, callees_too=False)
    if original is not None:
        functools.update_wrapper(function, original)
    return kind(function) if kind else function
