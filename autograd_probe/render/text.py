"""Writes the report as text for a terminal or a log."""

import os

from autograd_probe.render.summary import other_limits, verdict, what_was_checked
from autograd_probe.render.table import Table, flow_table
from autograd_probe.render.terminal.finding import finding_lines
from autograd_probe.render.terminal.flow import flow_blocks, trend_blocks
from autograd_probe.render.terminal.style import hanging, painter
from autograd_probe.render.terminal.timeline import timeline_blocks
from autograd_probe.report_data import Finding, Report


def finding_text(finding: Finding, *, colour: bool = False) -> str:
    return "\n".join(finding_lines(finding, painter(colour)))


def flow_text(report: Report, *, colour: bool = False, loss: str | None = None, depth: int | None = None) -> str:
    """Write the formulas and tables. No count of iterations is in them, so a steady loop gives the same text."""
    return table_text(report, flow_table(report, loss, depth), colour=colour, loss=loss, depth=depth)


def table_text(report: Report, table: Table, *, colour: bool, loss: str | None, depth: int | None) -> str:
    """As `flow_text`, for a flow table that has already been built with these options."""
    return _joined(flow_blocks(report, table, loss, depth, painter(colour)))


def report_text(report: Report, *, colour: bool = False, loss: str | None = None, depth: int | None = None) -> str:
    paint = painter(colour)
    table = flow_table(report, loss, depth)
    return _joined(
        [
            *(finding_lines(finding, paint) for finding in report.findings),
            *flow_blocks(report, table, loss, depth, paint),
            *trend_blocks(report, table, depth, paint),
            *timeline_blocks(report.timeline, paint),
            [line for limit in other_limits(report) for line in hanging("limit: ", limit)],
            _closing_lines(report),
        ]
    )


def run_text(report: Report, table: Table, *, colour: bool = False, depth: int | None = None) -> str:
    """Write what a log still lacks when a run ends: the trends and the verdict."""
    return _joined([*trend_blocks(report, table, depth, painter(colour)), _closing_lines(report)])


def _closing_lines(report: Report) -> list[str]:
    sentences = filter(None, [what_was_checked(report), verdict(report)])
    return [line for sentence in sentences for line in hanging("", sentence)]


def wants_colour(stream: object) -> bool:
    if os.environ.get("NO_COLOR"):
        return False
    if os.environ.get("FORCE_COLOR"):
        return True
    try:
        return os.environ.get("TERM") != "dumb" and bool(getattr(stream, "isatty", bool)())
    except (OSError, ValueError):  # closed
        return False


def _joined(blocks: list[list[str]]) -> str:
    return "\n\n".join("\n".join(block) for block in blocks if block)
