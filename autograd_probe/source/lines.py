"""Positions in running code, and the call stacks made of them."""

from __future__ import annotations

import copy
import enum
import functools
import importlib.util
import itertools
import linecache
import os
import sysconfig
from collections.abc import Iterator
from types import CodeType
from typing import Any

TRAMPOLINE = "<autograd_probe>"
COMPREHENSIONS = frozenset({"<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>"})
_INTERCEPTORS = frozenset({"__torch_function__", "__torch_dispatch__"})


class Origin(enum.Enum):
    USER = enum.auto()
    LIBRARY = enum.auto()
    TORCH = enum.auto()
    PYTHON = enum.auto()
    PROBE = enum.auto()


class Code:
    """A code object, with the text that its file had when it was first seen."""

    def __init__(self, code: CodeType, namespace: dict[str, Any]) -> None:
        self.code = code
        self.origin = Origin.PROBE if code.co_qualname == TRAMPOLINE else _origin_of(code.co_filename)
        if any(name.startswith("__compiled_fn") for name in code.co_names):
            self.origin = Origin.TORCH  # torch.compile's rewrite of a function has its file, but not its lines
        self.file = code.co_filename
        self.text: list[str] = []
        self.lines: dict[int, Line] = {}
        self._by_span: dict[object, Line] = {}
        if self.origin in (Origin.USER, Origin.LIBRARY) and not self.file.startswith("<string"):
            if os.path.exists(self.file):
                linecache.checkcache(self.file)
                self.file = os.path.abspath(self.file)
            self.text = linecache.getlines(code.co_filename, namespace)

    def line_at(self, offset: int) -> Line:
        if offset not in self.lines:
            # Once Python has specialised a call, it reports another offset for it.
            line = Line(self, offset)
            self.lines[offset] = self._by_span.setdefault(line.span or offset, line)
        return self.lines[offset]


class Line:
    """One instruction of a code object. There is one Line for each, so they compare by identity."""

    def __init__(self, code: Code, offset: int) -> None:
        self.code = code
        self.origin = code.origin
        self.file = code.file
        self.function = code.code.co_name
        first, last, start, end = next(itertools.islice(code.code.co_positions(), max(offset, 0) // 2, None))
        self.number = first or code.code.co_firstlineno
        self.span = None if last is None or start is None or end is None else (self.number, start, last, end)

    def moved_to(self, span: tuple[int, int, int, int]) -> Line:
        """Another place in the same file."""
        moved = copy.copy(self)
        moved.number, moved.span = span[0], span
        return moved

    @property
    def place(self) -> tuple[str, int]:
        return self.file, self.number


class Stack:
    """A line and its callers. Equal stacks are the same object."""

    def __init__(self, line: Line, caller: Stack | None) -> None:
        self.line = line
        self.caller = caller
        self.is_cut_off: bool = caller is not None and caller.is_cut_off  # it lacks some outer frames

    def __iter__(self) -> Iterator[Line]:
        """Innermost first."""
        stack: Stack | None = self
        while stack is not None:
            yield stack.line
            stack = stack.caller

    @functools.cached_property
    def levels(self) -> tuple[Line, ...]:
        """The lines of the user and of libraries, outermost first. A comprehension stands in for its function."""
        kept: list[Line] = []
        for line in reversed(list(self)):
            if line.origin in (Origin.USER, Origin.LIBRARY) and line.function not in _INTERCEPTORS:
                if line.function in COMPREHENSIONS and kept and kept[-1].file == line.file:
                    kept.pop()
                kept.append(line)
        return tuple(kept)

    @functools.cached_property
    def user(self) -> Line | None:
        """The innermost line of the user's, or of a library where the user has none."""
        own = [line for line in self.levels if line.origin is Origin.USER] or self.levels
        return own[-1] if own else None

    @property
    def innermost(self) -> Line | None:
        """The last of the levels, whether it is the user's or a library's."""
        return self.levels[-1] if self.levels else None

    @property
    def library(self) -> Line | None:
        return None if self.innermost is self.user else self.innermost

    @property
    def lacks_source(self) -> bool:
        """As in a program that Python read from standard input."""
        return self.innermost is not None and not self.innermost.code.text

    def passes(self, file_ending: str, function: str | None = None) -> bool:
        """Whether torch's file of that name runs below the innermost line that is not torch's."""
        for line in self:
            if line.origin in (Origin.USER, Origin.LIBRARY):
                break
            if function in (None, line.function) and file_ending in line.file.replace(os.sep, "/"):
                return True
        return False


def shared_depth(one: Stack, other: Stack) -> int:
    """How many outer levels two stacks have in common."""
    return sum(
        1 for _ in itertools.takewhile(lambda pair: pair[0] is pair[1], zip(one.levels, other.levels, strict=False))
    )


@functools.lru_cache(maxsize=4096)
def _origin_of(file: str) -> Origin:
    if file.startswith(("<frozen", "<eval_with_key")):
        return Origin.PYTHON if file.startswith("<frozen") else Origin.TORCH
    if file.startswith("<"):
        return Origin.USER
    path = os.path.realpath(file)
    package, torch, scripts, standard = _folders()
    parts = path.split(os.sep)
    if path.startswith(package):
        return Origin.PROBE
    if path.startswith(torch) or any(part.startswith("torchinductor_") for part in parts):
        return Origin.TORCH
    if "site-packages" in parts or "dist-packages" in parts or path.startswith(scripts):
        return Origin.LIBRARY
    return Origin.PYTHON if path.startswith(standard) else Origin.USER


@functools.cache
def _folders() -> list[str]:
    torch = importlib.util.find_spec("torch")
    folders = (
        os.path.dirname(os.path.dirname(__file__)),
        os.path.dirname(torch.origin) if torch and torch.origin else os.devnull,
        sysconfig.get_path("scripts"),
        sysconfig.get_path("stdlib"),
    )
    return [os.path.realpath(folder) + os.sep for folder in folders]
