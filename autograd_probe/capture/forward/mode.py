"""The function mode, and how it gets onto and off each thread's stack of modes."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from autograd_probe.capture import internals, sites
from autograd_probe.capture.forward.functions import KINDS

if TYPE_CHECKING:
    from autograd_probe.capture.recorder import Recorder


class Mode(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if kwargs is None:
            kwargs = {}
        if is_compiling():
            return func(*args, **kwargs)
        call = None
        try:
            kind = KINDS[func]
            if kind is None:
                return func(*args, **kwargs)
            operations = self.recorder.operations
            through, call = operations.begin(kind, sys._getframe(1), args, kwargs)
            result = through(func, args, kwargs)
        except BaseException as error:
            if call is not None:
                operations.fail(call, error)
            sites.hide_own_frames(error)
            raise
        if call is not None:
            operations.finish(call, result)
        return result

    def leave_this_thread(self) -> None:
        """Torch puts a mode back when its handler returns, so the removal has to wait for the next Python event."""

        def remove(frame: object, event: str, argument: object) -> None:
            if self.recorder.recording or internals.remove_mode(self) is not None:
                sys.setprofile(None)

        if sys.getprofile() is None:
            sys.setprofile(remove)


internals.hide_from_compiler(Mode.__torch_function__.__code__, callees_too=False)
internals.hide_from_compiler(type(KINDS).__missing__.__code__, callees_too=True)
internals.hide_from_compiler(sites.hide_own_frames.__code__, callees_too=True)
