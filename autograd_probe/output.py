"""Where a report goes: the log and the files."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import sys
import weakref
from typing import IO, Any

from autograd_probe import files
from autograd_probe.render.text import finding_text, flow_text, wants_colour
from autograd_probe.report import Finding, Report

Log = IO[str] | logging.Logger | logging.LoggerAdapter[Any] | None
MOST_REMEMBERED = 4096


class StandardError:
    """Whatever `sys.stderr` is when there is something to say."""

    def write(self, text: str) -> None:
        sys.stderr.write(text)

    def __repr__(self) -> str:
        return "<standard error>"


STANDARD_ERROR: Any = StandardError()

# Nothing is logged twice to one destination.
_logged: weakref.WeakKeyDictionary[object, set[int]] = weakref.WeakKeyDictionary()
_logged_elsewhere: set[int] = set()


class Output:
    def __init__(self, log: Log, paths: list[str]) -> None:
        self.log, self.patterns = log, paths
        self.rank: int | None = None
        self._folder = ""

    def paths(self) -> list[str]:
        """Ranks never share a file: without `{rank}` or `{pid}`, the rank goes before the ending."""
        found = []
        for pattern in self.patterns:
            if self.rank and "{rank}" not in pattern and "{pid}" not in pattern:
                stem, ending = os.path.splitext(pattern)
                pattern = f"{stem}.rank{self.rank}{ending}"
            found.append(pattern.replace("{rank}", str(self.rank or 0)).replace("{pid}", str(os.getpid())))
        return found

    def check(self) -> None:
        for path in self.paths():
            files.check_writable(path)
        self._folder = os.getcwd() if self.patterns else ""  # the program may change directory

    def save(self, report: Report) -> None:
        for path in self.paths():
            try:
                report.save(os.path.join(self._folder, path))
            except Exception as error:
                self._say(f"autograd_probe: the report was not saved: {error}", logging.ERROR)

    def finding(self, finding: Finding) -> None:
        """Counts of iterations aside, the same finding in a later block is not news."""
        places = tuple((site.file, site.line) for site in finding.sites)
        identity = (
            finding.code,
            finding.severity,
            places,
            re.sub(r"\d+ (earlier )?iterations?|iteration \d+|of \d+$", "", finding.message),
        )
        level = logging.INFO if finding.severity == "note" else logging.WARNING
        if self.log is not None and self.is_new(identity):
            self._say(finding_text(finding, colour=self._has_colour()), level, is_known_new=True)

    def table(self, report: Report) -> None:
        if text := flow_text(report, colour=self._has_colour()):
            self._say(text, logging.INFO)

    def _destination(self) -> Any:
        return sys.stderr if self.log is STANDARD_ERROR else self.log

    def _has_colour(self) -> bool:
        return hasattr(self.log, "write") and wants_colour(self._destination())

    def is_new(self, identity: object) -> bool:
        try:
            known = _logged.setdefault(self._destination(), set())
        except TypeError:  # it can't be weakly referred to
            known = _logged_elsewhere
        if hash(identity) in known or len(known) > MOST_REMEMBERED:
            return False
        known.add(hash(identity))
        return True

    def _say(self, text: str, level: int, is_known_new: bool = False) -> None:
        if self.log is None or not (is_known_new or self.is_new(text)):
            return
        if self.rank is not None:
            text = "\n".join(f"[rank {self.rank}] {line}".rstrip() for line in text.split("\n"))
        destination = self._destination()
        if isinstance(destination, (logging.Logger, logging.LoggerAdapter)):
            destination.log(level, "%s", text)
            return
        with contextlib.suppress(
            OSError, ValueError, AttributeError
        ):  # a closed or missing stream must not end the run
            encoding = getattr(destination, "encoding", None) or "utf-8"
            destination.write(text.encode(encoding, "backslashreplace").decode(encoding) + "\n\n")
            destination.flush()
