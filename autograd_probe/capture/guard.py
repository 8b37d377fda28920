"""The parts of the recorder, and the wrappers that keep their work from disturbing the program."""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable
from typing import TYPE_CHECKING, Concatenate, ParamSpec, TypeVar

from autograd_probe.capture import internals

if TYPE_CHECKING:
    from autograd_probe.capture.recorder import Recorder, ThreadState
    from autograd_probe.capture.tensors import Tensors

P = ParamSpec("P")
R = TypeVar("R")


class Part:
    """One of the recorder's concerns."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.tensors: Tensors = recorder.tensors
        self.thread: ThreadState = recorder.thread

    def setup(self) -> None:
        """Make the part's own state."""


AnyPart = TypeVar("AnyPart", bound=Part)


def guarded(method: Callable[Concatenate[AnyPart, P], R]) -> Callable[Concatenate[AnyPart, P], R | None]:
    """No mode, subclass or compiler sees the method's work, and its failure becomes a note."""

    def run(part: AnyPart, /, *args: P.args, **kwargs: P.kwargs) -> R | None:
        try:
            with internals.unobserved():
                return method(part, *args, **kwargs)
        except Exception as error:
            part.recorder.fault(error)
            return None

    internals.hide_from_compiler(run.__code__, callees_too=True)
    return functools.wraps(method)(run)


def in_bulk(function: Callable[P, R]) -> Callable[P, R]:
    """For work that makes an object for each node or parameter, and would have the collector scan the whole heap."""

    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        collects = gc.isenabled()
        try:
            gc.disable()
            return function(*args, **kwargs)
        finally:
            if collects:
                gc.enable()

    return functools.wraps(function)(run)
