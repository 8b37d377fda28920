"""Positions in running code, and the call stacks made of them."""

from __future__ import annotations

import copy
import enum
import functools
import itertools
import linecache
import os
import pathlib
import sysconfig
from collections.abc import Iterator
from types import CodeType
from typing import Any

from autograd_probe.source import texts

TRAMPOLINE = "<autograd_probe>"  # the qualified name of the probe's functions that pose as a line of the user's
COMPREHENSIONS = frozenset({"<listcomp>", "<dictcomp>", "<setcomp>", "<genexpr>"})
_INTERCEPTORS = frozenset({"__torch_function__", "__torch_dispatch__"})  # they only pass a call on
_OWN_FOLDER = pathlib.Path(os.path.realpath(__file__)).parents[1]


class Origin(enum.Enum):
    """Whose code something is."""

    USER = enum.auto()
    LIBRARY = enum.auto()
    TORCH = enum.auto()
    PYTHON = enum.auto()
    PROBE = enum.auto()


class TorchPart(enum.Flag):
    """The parts of torch that matter to the probe. Only `capture/internals/code.py` knows which code is which."""

    NONE = 0
    ANY = enum.auto()
    NN = enum.auto()
    LAYER_WITH_INPLACE = enum.auto()  # activations and dropout, which have the option inplace=True
    WEIGHT_HOOKS = enum.auto()  # pruning and the older weight norms, which keep a computed weight on the module
    STATE_DICT = enum.auto()
    SAMPLING = enum.auto()  # a distribution's sample()
    CHECKPOINT = enum.auto()
    CONTEXT_DECORATOR = enum.auto()  # such as @torch.no_grad()
    GRAD_SCALER = enum.auto()
    GRADIENT_UPKEEP = enum.auto()  # changes gradients, but not which losses they came from: clipping, sharding
    DDP = enum.auto()
    DISTRIBUTED = enum.auto()
    SHARDING = enum.auto()  # FSDP and DTensor
    PIPELINE = enum.auto()
    DRY_RUN = enum.auto()  # a pipeline stage runs on uninitialised memory, to learn its shapes
    COMPILED_RUNTIME = enum.auto()
    PRINTING = enum.auto()
    SEQUENTIAL = enum.auto()  # the forward of nn.Sequential


class Code:
    """A code object, with the text that it was compiled from. `namespace` is its globals."""

    def __init__(self, code: CodeType, namespace: dict[str, Any], torch_parts: TorchPart = TorchPart.NONE) -> None:
        self.code = code
        self.torch_parts = torch_parts
        if code.co_qualname == TRAMPOLINE:
            self.origin = Origin.PROBE
        elif torch_parts:
            self.origin = Origin.TORCH
        else:
            self.origin = _origin_of(code.co_filename)
        self.file = code.co_filename
        self._versions: list[list[str]] = []  # of its file
        self._is_editable = False
        self.lines: dict[int, Line] = {}  # by the instruction's offset
        self._by_span: dict[object, Line] = {}
        if self.origin in (Origin.USER, Origin.LIBRARY) and not self.file.startswith("<string"):
            self._is_editable = texts.is_editable(self.file)
            if self._is_editable:
                self.file = os.path.abspath(self.file)
                self._versions = texts.versions_of(self.file, namespace)
            else:
                self._versions = [linecache.getlines(self.file, namespace)]

    @functools.cached_property
    def text(self) -> list[str]:
        """The lines of its file. There are none if it has no source, or if its part of the file has been edited."""
        if self._is_editable:
            return texts.text_of(self.code, self._versions)
        return next(iter(self._versions), [])

    def line_at(self, offset: int) -> Line:
        if offset not in self.lines:
            # Once Python has specialised a call, it reports another offset for it.
            line = Line(self, offset)
            self.lines[offset] = self._by_span.setdefault(line.span or offset, line)
        return self.lines[offset]


class Line:
    """One instruction of a code object. There is one Line for each, so they compare by identity."""

    runs_training = False  # it is a call such as `trainer.train()`, in which a library does whole steps

    def __init__(self, code: Code, offset: int) -> None:
        self.code = code
        self.origin = code.origin
        self.file = code.file
        self.function = code.code.co_name
        first, last, start, end = next(itertools.islice(code.code.co_positions(), max(offset, 0) // 2, None))
        self.number = first or code.code.co_firstlineno
        self.span: tuple[int, int, int, int] | None = None  # its first line and column, and its last
        if last is not None and start is not None and end is not None:
            self.span = self.number, start, last, end

    def moved_to(self, span: tuple[int, int, int, int]) -> Line:
        """Return another place in the same file."""
        moved = copy.copy(self)
        moved.number = span[0]
        moved.span = span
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
        """Yield the lines, the innermost first."""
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
        """The innermost level, if that is a library's line below one of the user's."""
        if self.innermost is self.user:
            return None
        return self.innermost

    @property
    def shown(self) -> Line | None:
        """The line to name: the user's, unless that is the same for all that happens in a library's training loop."""
        if self.user is not None and self.user.runs_training:
            return self.innermost
        return self.user

    @property
    def lacks_source(self) -> bool:
        """Whether the innermost level has no text, as in a program that Python read from standard input."""
        return self.innermost is not None and not self.innermost.code.text

    def passes(self, part: TorchPart) -> bool:
        """Whether that part of torch runs below the innermost line of the user's or of a library."""
        for line in self:
            if line.origin in (Origin.USER, Origin.LIBRARY):
                break
            if part in line.code.torch_parts:
                return True
        return False


def shared_depth(one: Stack, other: Stack) -> int:
    """Return how many outer levels two stacks have in common."""
    depth = 0
    for ours, theirs in zip(one.levels, other.levels, strict=False):
        if ours is not theirs:
            break
        depth += 1
    return depth


@functools.lru_cache(maxsize=4096)
def _origin_of(file: str) -> Origin:
    """Say whose a file is, given that it is not torch's."""
    if file.startswith("<frozen"):
        return Origin.PYTHON
    if file.startswith("<"):  # standard input, or a cell of a notebook
        return Origin.USER
    path = pathlib.Path(os.path.realpath(file))
    if path.is_relative_to(_OWN_FOLDER):
        return Origin.PROBE
    if path.stem == "typing_extensions":  # it wraps torch's deprecated functions, as `warnings` does from 3.13 on
        return Origin.PYTHON
    if "site-packages" in path.parts or "dist-packages" in path.parts or path.is_relative_to(_python_folder("scripts")):
        return Origin.LIBRARY
    if path.is_relative_to(_python_folder("stdlib")):
        return Origin.PYTHON
    return Origin.USER


@functools.cache
def _python_folder(name: str) -> str:
    return os.path.realpath(sysconfig.get_path(name))


def is_users(file: str) -> bool:
    return _origin_of(file) is Origin.USER
