"""Builds each part once, and hands it the other parts that its fields name."""

from __future__ import annotations

import functools
import typing
from typing import Any

from autograd_probe.capture.checks.registry import CHECKS, Checks
from autograd_probe.capture.hooks.mode import Calls, Mode
from autograd_probe.capture.state.context import Context
from autograd_probe.capture.state.part import AnyPart


class Assembly:
    """Only the recorder has one. No part can ask it for another."""

    def __init__(self, context: Context) -> None:
        self._built: dict[type, Any] = {Context: context}
        self[Checks].members = [self[check] for check in CHECKS]
        context.mode = Mode(self[Calls])

    def __getitem__(self, kind: type[AnyPart]) -> AnyPart:
        part: AnyPart | None = self._built.get(kind)
        if part is None:
            part = self._built[kind] = kind(*self.fields_of(kind))
        return part

    def fields_of(self, kind: Any) -> list[Any]:
        """Return the context and the parts that a class's annotations name."""
        return [self[needed] for needed in _types_of_fields(kind)]

    def inherit(self, earlier: Assembly) -> None:
        """Let each part that has an `inherit` take over what its counterpart of an earlier block worked out."""
        for kind, part in self._built.items():
            if hasattr(kind, "inherit"):
                part.inherit(earlier._built[kind])


@functools.cache
def _types_of_fields(kind: Any) -> list[Any]:
    return list(typing.get_type_hints(kind).values())
