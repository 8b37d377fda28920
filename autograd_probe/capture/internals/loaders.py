"""Tells when a process turns out to be a DataLoader's worker."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any


def before_loader_worker(callback: Callable[[], None]) -> None:
    """Call back as the worker's loop begins. A spawned worker looks that loop up by name, once torch is imported."""
    loop = getattr(sys.modules.get("torch.utils.data._utils.worker"), "_worker_loop", None)
    if loop is None:  # that costs the workers time, and the report nothing
        return

    @functools.wraps(loop)
    def announced_loop(*args: Any, **kwargs: Any) -> None:
        callback()
        loop(*args, **kwargs)

    setattr(sys.modules[loop.__module__], loop.__name__, announced_loop)
