"""Sends what a probe finds to its log and to its files."""

from __future__ import annotations

import logging
import multiprocessing
import os
import re
import sys
import time
import weakref
from collections.abc import Callable, Hashable
from typing import IO, Any

from autograd_probe import files
from autograd_probe.interrupts import let_interrupt_pass
from autograd_probe.render.columns import choose_columns
from autograd_probe.render.table import Table, flow_table
from autograd_probe.render.text import finding_text, run_text, table_text, wants_colour
from autograd_probe.report_data import Finding, Report
from autograd_probe.sharing import working_directory

Log = IO[str] | logging.Logger | logging.LoggerAdapter[Any] | None
MOST_REMEMBERED = 4096
LONGEST_RETRY_GAP = 1000  # optimizer steps between two attempts at a save that fails
_COUNTS = re.compile(r"[\d,]+ (earlier )?iterations?|iteration [\d,]+|of [\d,]+$")


class StandardError:
    """The default log writes to whatever `sys.stderr` is at that moment."""

    def write(self, text: str) -> None:
        sys.stderr.write(text)

    def __repr__(self) -> str:
        return "<standard error>"


STANDARD_ERROR: Any = StandardError()


class _Recent:
    """A set that forgets what it met longest ago, so that a long job can't fill it. It keeps only hashes."""

    def __init__(self) -> None:
        self._hashes: dict[int, None] = {}

    def __contains__(self, key: object) -> bool:
        return hash(key) in self._hashes

    def add(self, key: object) -> bool:
        """Remember the key, and tell whether it is new."""
        is_new = key not in self
        self.discard(key)  # so that it moves to the end
        self._hashes[hash(key)] = None
        if len(self._hashes) > MOST_REMEMBERED:
            del self._hashes[next(iter(self._hashes))]
        return is_new

    def discard(self, key: object) -> None:
        self._hashes.pop(hash(key), None)


# These outlive a probe, since a loop may make a new one for each step.
_writable = _Recent()  # the paths that have passed their check
_logged: weakref.WeakKeyDictionary[object, _Recent] = weakref.WeakKeyDictionary()  # nothing is logged twice
_logged_elsewhere = _Recent()


def launched_rank() -> int | None:
    """Return the rank that a launcher such as torchrun gave this process. It is known before any process group is."""
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() else None


def path_for_rank(pattern: str, rank: str) -> str:
    """Ranks never share a file: without `{rank}`, any rank but 0 goes before the ending. Two hosts can share a pid."""
    if "{rank}" in pattern or rank == "0":
        return pattern.replace("{rank}", rank)
    stem, ending = os.path.splitext(pattern)
    return f"{stem}.rank{rank}{ending}"


def _with_pid(pattern: str) -> str:
    stem, ending = os.path.splitext(pattern)
    return pattern if "{pid}" in pattern else f"{stem}.{{pid}}{ending}"


def identity_of(finding: Finding) -> Hashable:
    """Return a key that is equal for the same finding in a later block or on another rank, whose counts may differ."""
    places = tuple((os.path.basename(site.file), site.line) for site in finding.sites)
    return finding.code, finding.severity, places, _COUNTS.sub("", finding.message)


class Output:
    """An output is one probe's log and the files that it saves."""

    def __init__(self, log: Log, paths: list[str]) -> None:
        self.log, self.patterns = log, paths
        self.rank: int | None = None
        self.saved: set[str] = set()  # the paths whose latest save succeeded
        self.folder = ""  # the project's: the working directory at the first entry
        self.is_one_of_many = False  # other processes of the job have the same patterns, and may have no rank
        self.is_muted = False  # nothing is logged or saved until the process trains
        self.loss: str | None = None  # with `depth`, what the views show, as in `Report.save`
        self.depth: int | None = None
        self.saved_at = time.monotonic()
        self._has_checked = False
        self._retry_gap = 0  # in optimizer steps; 0 while no save has failed
        self._steps_since_save = 0

    def paths(self) -> list[str]:
        rank, process = str(self.rank or 0), str(os.getpid())
        patterns = self.patterns
        if self.is_one_of_many and self.rank is None and multiprocessing.parent_process() is not None:
            patterns = list(map(_with_pid, patterns))
        return [path_for_rank(pattern, rank).replace("{pid}", process) for pattern in patterns]

    def check(self) -> None:
        """Refuse a path that can't be written, unless it once could: by then the job is running, and must go on."""
        self.folder = self.folder or working_directory()  # the program may change directory, also between two blocks
        for pattern, path in zip(self.patterns, self.paths(), strict=True):
            absolute = os.path.join(self.folder, pattern)
            if not self._has_checked and absolute not in _writable:
                files.check_writable(self._located(path))
            _writable.add(absolute)
        self._has_checked = True

    def _located(self, path: str) -> str:
        """Keep the path as the user wrote it, for messages, for as long as that leads to the same place."""
        if working_directory() == self.folder:
            return path
        return os.path.join(self.folder, path)

    def save(self, report: Report) -> None:
        """Write every file. A failure is logged, once until that file has been saved again, and is never raised."""
        if self.is_muted:
            return
        # Even with log=None, whoever asked for a file must learn that it is not there.
        log = STANDARD_ERROR if self.log is None else self.log
        has_failed = False
        loss = self._loss_in(report)
        for path in self.paths():
            failure = ("not saved", os.path.join(self.folder, path))
            try:
                files.save(report, self._located(path), project=self.folder, loss=loss, depth=self.depth)
            except Exception as error:
                let_interrupt_pass(error)
                has_failed = True
                self.saved.discard(path)
                if _logged_to(log).add(failure):
                    self._say(log, f"autograd_probe: the report was not saved: {error}", logging.ERROR)
            else:
                self.saved.add(path)
                _logged_to(log).discard(failure)
        # The wait doubles, so that a disk that stays full costs the job next to nothing.
        self._retry_gap = min(2 * self._retry_gap or 1, LONGEST_RETRY_GAP) if has_failed else 0
        self._steps_since_save = 0
        self.saved_at = time.monotonic()

    def retry_after_step(self, report: Callable[[], Report]) -> None:
        """Count an optimizer's step, and save again if the latest save failed long enough ago."""
        self._steps_since_save += 1
        if self._retry_gap and self._steps_since_save >= self._retry_gap:
            self.save(report())

    def finding(self, finding: Finding) -> None:
        if self.log is not None and self.is_new(identity_of(finding)):
            level = logging.INFO if finding.severity == "note" else logging.WARNING
            self._say(self.log, finding_text(finding, colour=self._has_colour()), level)

    def table_of(self, report: Report) -> Table:
        """Return the flow table with the columns and rows that the log shows."""
        return flow_table(report, self._loss_in(report), self.depth)

    def table(self, report: Report, table: Table) -> None:
        text = table_text(report, table, colour=self._has_colour(), loss=self._loss_in(report), depth=self.depth)
        if text and self.log is not None and self.is_new(text):
            self._say(self.log, text, logging.INFO)

    def end_of_run(self, report: Report, table: Table) -> None:
        self.note(run_text(report, table, colour=self._has_colour(), depth=self.depth))

    def why_loss_is_missing(self, report: Report) -> str:
        """Return why `loss` can't be shown alone, or nothing if it can."""
        try:
            if self.loss is not None:
                choose_columns(report, self.loss)
        except ValueError as error:
            return str(error)
        return ""

    def _loss_in(self, report: Report) -> str | None:
        """A loss may come late in a run, or never. Until it does, the views show all the others."""
        if self.why_loss_is_missing(report):
            return None
        return self.loss

    def note(self, text: str) -> None:
        if self.log is not None:
            self._say(self.log, text, logging.INFO)

    def warning(self, text: str) -> None:
        self._say(self.log, text, logging.WARNING)

    def error(self, text: str) -> None:
        """Say that something which the user asked for has failed. This is said even with log=None."""
        self._say(STANDARD_ERROR if self.log is None else self.log, text, logging.ERROR)

    def is_new(self, identity: object) -> bool:
        return _logged_to(self.log).add(identity)

    def _has_colour(self) -> bool:
        return hasattr(self.log, "write") and wants_colour(_destination(self.log))

    def _say(self, log: Log, text: str, level: int) -> None:
        if self.is_muted:
            return
        destination = _destination(log)
        if isinstance(destination, (logging.Logger, logging.LoggerAdapter)):
            destination.log(level, "%s", self._tagged(text))
            return
        try:
            encoding = getattr(destination, "encoding", None) or "utf-8"
            encodable = self._tagged(text + "\n").encode(encoding, "backslashreplace").decode(encoding)
            destination.write(encodable + "\n")  # in one piece, so that ranks which share a stream don't mix lines
            destination.flush()
        except (OSError, ValueError, AttributeError) as error:  # a closed or missing stream must not end the run
            let_interrupt_pass(error)

    def _tagged(self, text: str) -> str:
        if self.rank is None:
            return text
        return "\n".join(f"[rank {self.rank}] {line}".rstrip() for line in text.split("\n"))


def _destination(log: Log) -> Any:
    return sys.stderr if log is STANDARD_ERROR else log


def _logged_to(log: Log) -> _Recent:
    try:
        return _logged.setdefault(_destination(log), _Recent())
    except TypeError:  # it can't be weakly referred to
        return _logged_elsewhere
