"""Writes the formulas, the flow table and the measurements as text."""

import math

from autograd_probe.render.columns import Column, Formula, formulas, losses_of
from autograd_probe.render.elements import element_counts
from autograd_probe.render.locations import location
from autograd_probe.render.measures import cosines, number, row_norms, unmeasured
from autograd_probe.render.memory import (
    other_lines,
    saved_for_backward,
    saved_in_rows,
    saved_outside_rows,
    saving_lines,
)
from autograd_probe.render.strings import clean, pad, shorten_path, width
from autograd_probe.render.summary import table_limits
from autograd_probe.render.table import Row, Table, shown_rows
from autograd_probe.render.terminal.grid import GridRow, grid_lines
from autograd_probe.render.terminal.style import COLUMNS, Paint, hanging
from autograd_probe.render.trends import loss_trends, row_trends, span_of
from autograd_probe.report_data import Report
from autograd_probe.words import byte_size, counted

_MOST_FORMULAS = 8
_MOST_COSINES = 8
_MOST_LINES = 6
_MOST_TRENDS = 16
_WIDEST_LAYERS = 38
_ROOMY = 7  # a table with more columns is likely to take several blocks


def flow_blocks(report: Report, table: Table, loss: str | None, depth: int | None, paint: Paint) -> list[list[str]]:
    if not report.losses:
        return [_saving_lines(report, paint)]
    rows = shown_rows(table, depth)
    return [
        _formulas(formulas(report, loss), paint),
        _fates(report, table, rows, paint),
        _limits(report, table),
        _norms(table, rows, paint),
        _cosines(report, table, paint),
        _saved(report, depth, paint),
        _saving_lines(report, paint),
    ]


def trend_blocks(report: Report, table: Table, depth: int | None, paint: Paint) -> list[list[str]]:
    if not report.history.iterations:
        return []
    losses = [GridRow(name, [(text, "plain") for text in cells]) for name, *cells in loss_trends(report, table)]
    rows = [
        GridRow(name, [(text, "plain") for text in (*cells, ratio)])
        for (name, *cells), ratio in row_trends(report, shown_rows(table, depth))
    ]
    headings = ["first", "last", span_of(report)]
    return [
        grid_lines("value", headings, losses[:_MOST_TRENDS], paint),
        grid_lines("gradient norm", [*headings, "update / weight"], rows, paint),
    ]


def _formulas(entries: list[Formula], paint: Paint) -> list[str]:
    """Write each formula with its place to the right. The places line up."""
    shown = entries[:_MOST_FORMULAS]
    texts = [clean(entry.text) for entry in shown]
    places = [location(entry.loss.site) if entry.loss.site else "" for entry in shown]
    room = COLUMNS - 4 - max(map(width, places), default=0)
    text_width = max((width(text) for text in texts if width(text) <= room), default=0)
    lines = []
    for text, place in zip(texts, places, strict=True):
        lines += hanging("", text, indent=4)
        if not place:
            continue
        if width(lines[-1]) > room:
            lines.append("")
        lines[-1] = pad(lines[-1], text_width) + "    " + paint(place, "faint")
    if len(entries) > len(shown):
        lines.append(f"and {len(entries) - len(shown):,} more")
    return lines


def _fates(report: Report, table: Table, rows: list[Row], paint: Paint) -> list[str]:
    if not rows:
        losses = "this loss" if len(table.columns) == 1 else "these losses"
        return [f"No parameter takes part in {losses}."]
    owners = {row.routing.optimizers for row in rows if row.routing.optimizers or row.routing.gets_gradient}
    # In a table of several blocks, one word for all the rows would repeat each of them in the last block.
    names_owners_below = len(table.columns) > _ROOMY and len(owners) == 1 and any(owners)
    has_owners_column = any(owners) and not names_owners_below
    headings = [column.name for column in table.columns]
    if has_owners_column:
        headings.append("stepped by")
    grid = []
    for row in rows:
        optimizers = row.routing.optimizers
        cells = [(cell.text(optimizers), cell.state) for cell in row.routing.cells]
        if has_owners_column:
            cells.append((", ".join(optimizers) or "-", "plain"))
        grid.append(GridRow(row.name, cells))
    remarks = element_counts(table.tree)
    sizes = saved_in_rows(report, rows)
    if sizes and len(table.columns) <= _ROOMY:
        headings.append("saved")
        remarks = [*saved_outside_rows(report, rows), *remarks]
        for entry, size in zip(grid, sizes, strict=True):
            entry.cells.append((size, "plain"))
    lines = grid_lines("", headings, grid, paint)
    if names_owners_below:
        lines += hanging("stepped by ", ", ".join(*owners))
    if len(rows) < len(table.rows):
        lines.append(f"and {counted(len(table.rows) - len(rows), 'more row')}; depth=1 or the HTML page shows them all")
    for sentence in remarks:
        lines += hanging("", sentence, indent=2)
    return lines


def _limits(report: Report, table: Table) -> list[str]:
    limits = table_limits(report, losses_of(table.columns))
    return [line for lead, sentence in limits for line in hanging(f"{lead}: ", sentence, indent=2)]


def _norms(table: Table, rows: list[Row], paint: Paint) -> list[str]:
    lines = _norm_grid([column for column in table.columns if column.is_measured], rows, paint)
    for sentence in unmeasured(table):
        lines += hanging("", sentence, indent=2)
    return lines


def _norm_grid(columns: list[Column], rows: list[Row], paint: Paint) -> list[str]:
    if not columns:
        return []
    grid = []
    for row in rows:
        norms = row_norms(row, columns)
        if any(norm is not None for norm in norms):
            grid.append(GridRow(row.name, [_norm_cell(norm) for norm in norms]))
    headings = [f"{column.name} (largest)" if len(column.losses) > 1 else column.name for column in columns]
    return grid_lines("gradient norm", headings, grid, paint)


def _norm_cell(norm: float | None) -> tuple[str, str]:
    if norm is None:
        return "-", "faint"
    if not math.isfinite(norm):
        return number(norm), "error"
    return number(norm), "plain"


def _cosines(report: Report, table: Table, paint: Paint) -> list[str]:
    found = cosines(report, table)
    grid = [
        GridRow(f"{cosine.first} and {cosine.second}", [(f"{cosine.value:+.2f}", "plain"), (cosine.row, "plain")])
        for cosine in found[:_MOST_COSINES]
    ]
    lines = grid_lines("between", ["cosine", "on"], grid, paint)
    if len(found) > len(grid):
        lines.append(f"and {len(found) - len(grid):,} more, none lower")
    return lines


def _saved(report: Report, depth: int | None, paint: Paint) -> list[str]:
    entries = saved_for_backward(report, depth)
    grid = [GridRow(name, [(size, "plain"), (count, "plain")]) for name, size, count in entries]
    return grid_lines("saved for backward", ["size", "in"], grid, paint)


def _saving_lines(report: Report, paint: Paint) -> list[str]:
    found = saving_lines(report)
    grid = []
    for line in found[:_MOST_LINES]:
        cells = byte_size(line.bytes), shorten_path(clean(line.layers), _WIDEST_LAYERS) or "-", line.fate
        grid.append(GridRow(line.place(), [(text, "plain") for text in cells]))
    lines = grid_lines("saved at", ["size", "in", "then"], grid, paint)
    if found[_MOST_LINES:]:
        lines.append(other_lines(found[_MOST_LINES:]))
    return lines
