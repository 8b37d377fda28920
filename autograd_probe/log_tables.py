"""Puts the flow table in the log, and at the end of a run the trends of its terms and rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from autograd_probe.analysis.session import Session
from autograd_probe.output import Output
from autograd_probe.render.table import Table, shown_rows
from autograd_probe.report_data import Finding, Report


class _Built(NamedTuple):
    fingerprint: object
    report: Report
    table: Table


class LogTables:
    """A report and its table take long to build, so those of the latest table in the log are kept for the trends."""

    def __init__(self, session: Session, output: Output) -> None:
        self._session = session
        self._output = output
        self._latest: _Built | None = None

    def log_if_new(self, fingerprint: object, report: Callable[[], Report]) -> None:
        if self._output.is_new(fingerprint):
            self._latest = built = self._build(fingerprint, report())
            self._output.table(built.report, built.table)

    def log_trends(
        self, fingerprint: object, report: Callable[[], Report], findings: list[Finding], unrecorded: int
    ) -> None:
        """Log the trends and the verdict. `report` is called only if the latest table is out of date."""
        names = self._session.loss_names()
        built = self._latest
        if built is None or built.fingerprint != fingerprint or _names_in(built.report) != set(names.values()):
            built = self._build(fingerprint, report())
        rows = {row.name: row.parameters() for row in shown_rows(built.table, self._output.depth)}
        closing = self._session.closing_report(built.report, findings, names, rows)
        closing.rank = self._output.rank
        closing.unrecorded = unrecorded
        self._output.end_of_run(closing, built.table)

    def _build(self, fingerprint: object, report: Report) -> _Built:
        return _Built(fingerprint, report, self._output.table_of(report))


def _names_in(report: Report) -> set[str]:
    """The fingerprint leaves out the names of sums."""
    return {loss.name for loss in report.losses}
