"""Writes names that end alike as one pattern, such as `layers.*.lora_A` for an adapter on each of many projections."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

_WORD = re.compile(r"[^\W\d]")
_MOST_ALTERNATIVES = 3


def before_last_word(path: list[str]) -> list[str]:
    """Return the steps of a dotted name that come before the last one which is more than a number."""
    last_word = max((index for index, step in enumerate(path) if _WORD.search(step)), default=0)
    return path[:last_word]


def by_ending(names_of: Mapping[str, list[str]], all_names: Sequence[str]) -> list[tuple[str, list[str]]]:
    """Join the patterns that end alike, and return each new pattern with the old ones that it stands for.

    `names_of` has the names that each pattern matches. `all_names` are all there are, so that a `*` can say if it
    leaves some out.
    """
    groups: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for pattern in names_of:
        path = pattern.split(".")
        groups[tuple(path[len(before_last_word(path)) :])].append(pattern)
    joined = []
    for patterns in groups.values():
        names = [name for pattern in patterns for name in names_of[pattern]]
        joined.append((_listed(patterns) or _starred(names, all_names), patterns))
    return joined


def _listed(patterns: list[str]) -> str:
    """Write a few patterns that differ in one word as `attn.{q_proj,v_proj}.lora_A`. Others give an empty string."""
    paths = [pattern.split(".") for pattern in patterns]
    if len(paths) > _MOST_ALTERNATIVES or len(set(map(len, paths))) > 1:
        return ""
    choices = [list(dict.fromkeys(steps)) for steps in zip(*paths, strict=True)]
    varying = [steps for steps in choices if len(steps) > 1]
    if len(varying) > 1 or not all(step.isidentifier() for steps in varying for step in steps):
        return ""
    return ".".join("{" + ",".join(steps) + "}" if len(steps) > 1 else steps[0] for steps in choices)


def _starred(names: list[str], all_names: Sequence[str]) -> str:
    """Put one `*` for all that differs. As in `expect=`, it may stand for several steps."""
    paths = [name.split(".") for name in names]
    start = os.path.commonprefix([before_last_word(path) for path in paths])
    end = os.path.commonprefix([path[len(start) :][::-1] for path in paths])[::-1]
    prefix, suffix = "".join(f"{step}." for step in start), "".join(f".{step}" for step in end)
    matches = {name for name in all_names if name.startswith(prefix) and name.endswith(suffix)}.union(names)
    if len(matches) > len(names):
        return f"{prefix}*{suffix} ({len(names):,} of {len(matches):,})"
    return f"{prefix}*{suffix}"
