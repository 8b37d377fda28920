"""Keeps the log and the saved report current while a job runs, since it may be killed at any moment."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Hashable

from autograd_probe.analysis.session import Session
from autograd_probe.log_tables import LogTables
from autograd_probe.output import Output
from autograd_probe.report_data import Finding, Report

SAVE_GAP = 45  # seconds; the save waits for the end of a step, and still comes within a minute
FIRST_TABLE = 8  # the earliest iteration at which the table counts as settled
HELD = 100  # iterations for which a verdict must hold before it is logged


class Progress:
    """The session is asked after iterations 1, 2, 4, 8… and after every hundredth."""

    def __init__(self, session: Session, output: Output, tables: LogTables) -> None:
        self._session = session
        self._output = output
        self._tables = tables
        self._iteration = 0
        self._table: object = None  # its fingerprint at the latest look
        self._seen: set[Hashable] = set()  # the verdicts at the latest look
        self._logged: dict[Hashable, Finding] = {}

    def after_step(self, report: Callable[[], Report], report_without_history: Callable[[], Report]) -> None:
        iteration, output = self._session.clock.total, self._output
        if iteration == self._iteration:
            return
        self._iteration = iteration
        has_doubled = iteration.bit_count() == 1
        has_news = iteration % HELD == 0 and self._look_at_verdicts()
        if (has_doubled and iteration >= FIRST_TABLE // 2) or iteration % HELD == 0:
            self._look_at_table(report_without_history)
        if output.patterns and (has_doubled or has_news or time.monotonic() - output.saved_at > SAVE_GAP):
            output.save(report())

    def _look_at_table(self, report: Callable[[], Report]) -> None:
        if self._output.log is None or self._output.rank:
            return
        earlier, self._table = self._table, self._session.table_fingerprint()
        if earlier == self._table:
            self._tables.log_if_new(self._table, report)

    def _look_at_verdicts(self) -> bool:
        """Log those that have held since the latest look, or from the start. Return whether anything has changed."""
        verdicts = {_key_of(verdict): verdict for verdict in self._session.verdicts_so_far()}
        before = set(self._logged)
        self.log_overturned(list(verdicts.values()))
        for key, verdict in verdicts.items():
            if key not in self._logged and (key in self._seen or self._iteration == HELD):
                self._logged[key] = verdict
                self._output.finding(verdict)
        self._seen = set(verdicts)
        return set(self._logged) != before

    def log_overturned(self, findings: list[Finding]) -> None:
        standing = set(map(_key_of, findings))
        for key in [key for key in self._logged if key not in standing]:
            verdict = self._logged.pop(key)
            self._output.note(
                f"note[{verdict.code}]: by iteration {self._iteration:,}, this no longer holds: {verdict.message}"
            )


def _key_of(verdict: Finding) -> Hashable:
    places = tuple((os.path.basename(site.file), site.line) for site in verdict.sites)
    return verdict.code, places, tuple(verdict.parameters), tuple(verdict.losses)
