"""Checks the probe's options, so that a mistake is refused before anything runs."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterable, Mapping
from typing import Any

from autograd_probe.analysis.rules import all_codes
from autograd_probe.files import ending_of

NAMES = ("save", "log", "expect", "strict", "ignore", "measure", "deep", "steps")
PathLike = str | os.PathLike[str]


def refuse_unknown(options: Mapping[str, object]) -> None:
    if options:
        raise TypeError(f"probe() has no option {next(iter(options))!r}; the options are: {', '.join(NAMES)}")


def paths(save: PathLike | Iterable[PathLike] | None) -> list[str]:
    given = [] if save is None else list(save) if isinstance(save, Iterable) and not isinstance(save, str) else [save]
    for path in given:
        if not isinstance(path, (str, os.PathLike)):
            raise TypeError(f"save= takes a path or a list of paths, not {type(path).__name__}")
        ending_of(path)
    return [os.fspath(path) for path in given]


def check_log(log: object) -> None:
    if log is not None and not isinstance(log, (logging.Logger, logging.LoggerAdapter)) and not hasattr(log, "write"):
        raise TypeError(f"log= takes a stream, a logging.Logger or None, not {type(log).__name__}")


def ignored(ignore: str | Iterable[str]) -> list[str]:
    entries = [ignore] if isinstance(ignore, str) or not isinstance(ignore, Iterable) else list(ignore)
    for entry in entries:
        if not isinstance(entry, str):
            raise TypeError(f"ignore= takes strings such as 'unowned-parameter:*.logvar', not {type(entry).__name__}")
        if entry.partition(":")[0] not in all_codes():
            raise ValueError(
                f"ignore= has the unknown code {entry.partition(':')[0]!r}; the codes are: {', '.join(all_codes())}"
            )
    return entries


def recorded_steps(steps: int | range | None) -> range | None:
    if steps is None:
        return None
    if isinstance(steps, bool) or not isinstance(steps, (int, range)):
        raise TypeError(f"steps= takes a number of iterations or a range, not {type(steps).__name__}")
    found = range(steps) if isinstance(steps, int) else steps
    if (isinstance(steps, int) and steps < 0) or found.start < 0 or found.step < 0:
        raise ValueError(f"steps={steps!r} should count up from 0 or later")
    return found


def targets(expect: Mapping[str, Any] | None) -> dict[str, list[object]]:
    """For each loss, a list of modules, optimizers, names and lists of tensors."""
    if expect is None:
        return {}
    if not isinstance(expect, Mapping) or not all(isinstance(key, str) for key in expect):
        raise TypeError("expect= takes a dict from the names of losses to what each is meant to train")
    from autograd_probe.capture import subjects

    return {key: subjects.target_items(target, f"expect[{key!r}]") for key, target in expect.items()}
