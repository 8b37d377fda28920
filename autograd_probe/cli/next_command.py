"""The command that opens what a run has saved."""

import os
import shlex
import shutil
import sys
from pathlib import Path

from autograd_probe.cli.arguments import PROGRAM
from autograd_probe.files import ending_of
from autograd_probe.output import path_for_rank

_BEST_FIRST = (".json", ".html", ".svg", ".png", ".txt", ".md", ".dot")


def opening_command(saved: list[tuple[str, str]], folder: str) -> str:
    """`saved` has each `-o` as it was typed in `folder`, and as it was filled in."""
    pattern, path = min(saved, key=lambda pair: _BEST_FIRST.index(ending_of(pair[1])))
    ending = ending_of(path)
    if ending in (".html", ".svg", ".png"):
        return shlex.join([sys.executable, "-m", "webbrowser", Path(folder, path).as_uri()])
    paths = [path.removeprefix(os.path.join(folder, ""))]
    if ending == ".json" and os.environ.get("WORLD_SIZE", "1") != "1" and "{pid}" not in pattern:
        # `show` expands the star itself.
        paths = ([] if "{rank}" in pattern else [pattern]) + [path_for_rank(pattern, "*")]
    paths = [os.path.join(os.curdir, path) if path.startswith("-") else path for path in paths]
    if ending != ".json":
        return shlex.join(["more" if os.name == "nt" else "cat", *paths])
    program = [PROGRAM] if shutil.which(PROGRAM) else [sys.executable, "-m", "autograd_probe"]
    return shlex.join([*program, "show", *paths])
