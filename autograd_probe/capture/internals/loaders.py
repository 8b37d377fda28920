"""Tells when a process turns out to be a DataLoader's worker."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from autograd_probe.capture.internals.features import find


def before_loader_worker(callback: Callable[[], None]) -> None:
    """Call back as the worker's loop begins. A spawned worker looks that loop up by name, once torch is imported."""
    loop = find("utils.data._utils.worker._worker_loop", "stay out of a DataLoader's workers")
    if loop is None:
        return

    @functools.wraps(loop)
    def announced_loop(*args: Any, **kwargs: Any) -> None:
        callback()
        loop(*args, **kwargs)

    setattr(sys.modules[loop.__module__], loop.__name__, announced_loop)
