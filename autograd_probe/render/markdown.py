"""Writes the report as GitHub's Markdown, for a bug report or a pull request."""

import math
import re

from autograd_probe.render.cells import Cell
from autograd_probe.render.columns import formulas, losses_of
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
from autograd_probe.render.strings import clean, shorten, split_code
from autograd_probe.render.summary import finding_tag, other_limits, table_limits, verdict, versions, what_was_checked
from autograd_probe.render.table import Table, flow_table, shown_rows
from autograd_probe.render.terminal.finding import site_lines
from autograd_probe.render.terminal.style import painter
from autograd_probe.render.terminal.timeline import timeline_blocks
from autograd_probe.render.trends import loss_trends, row_trends, span_of
from autograd_probe.report_data import Finding, Report
from autograd_probe.words import byte_size, counted

_MOST_COSINES = 12
_MOST_LINES = 12
_LONGEST_SOURCE = 60
# An underscore inside a word means nothing to Markdown, and names are full of them.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$#!@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|^[-+=]|(?<=^\d)[.)]")


def report_markdown(report: Report, *, loss: str | None = None, depth: int | None = None) -> str:
    table = flow_table(report, loss, depth)
    blocks = [block for finding in report.findings for block in _finding(finding)]
    if report.losses:
        blocks += ["### Which loss trains what", _formulas(report, loss), *_fates(report, table, depth)]
        for lead, sentence in table_limits(report, losses_of(table.columns)):
            blocks.append(f"**{lead.capitalize()}:** {_prose(sentence)}")
        blocks += [*map(_prose, unmeasured(table)), *_measures(report, table, depth), *_trends(report, table, depth)]
    blocks += _saving_lines(report)
    timeline = timeline_blocks(report.timeline, painter(False))
    if timeline:
        lines = [line for block in timeline for line in (*block, "")]
        blocks += ["<details><summary>Timeline</summary>", _fenced(lines[:-1], "text"), "</details>"]
    blocks += [f"**Limit:** {_prose(limit)}" for limit in other_limits(report)]
    blocks += [_prose(what_was_checked(report)), _prose(verdict(report)), _prose(versions(report))]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _finding(finding: Finding) -> list[str]:
    blocks = [f"### {_code(finding_tag(finding))} {_sentence(finding.message)}"]
    if finding.sites:
        blocks.append(_fenced(site_lines(finding, painter(False)), "text"))
    for kind, entries in (("Note", finding.notes), ("Help", finding.help)):
        for entry in entries:
            prose, *code = entry.split("\n")
            blocks.append(f"**{kind}:** {_sentence(prose)}")
            if code:
                blocks.append(_fenced(code, "python"))
    if finding.command:
        blocks.append(f"**Try:** {_code(finding.command)}")
    return blocks


def _formulas(report: Report, loss: str | None) -> str:
    items = []
    for formula in formulas(report, loss):
        item = f"- {_code(formula.text)}"
        if formula.loss.site:
            item += f" at {_code(location(formula.loss.site))}"
        items.append(item)
    return "\n".join(items)


def _fates(report: Report, table: Table, depth: int | None) -> list[str]:
    rows = shown_rows(table, depth)
    lines = []
    for row in rows:
        optimizers = row.routing.optimizers
        norms = row_norms(row, table.columns)
        cells = [_cell(cell, optimizers, norm) for cell, norm in zip(row.routing.cells, norms, strict=True)]
        lines.append([_name(row.name), *cells, ", ".join(map(_name, optimizers)) or "-"])
    headings = ["module", *(_name(column.name) for column in table.columns), "stepped by"]
    sizes = saved_in_rows(report, rows)
    if sizes:
        headings.append("saved")
        lines = [[*line, size] for line, size in zip(lines, sizes, strict=True)]
    blocks = [_grid(headings, lines)]
    if len(rows) < len(table.rows):
        blocks.append(f"And {counted(len(table.rows) - len(rows), 'more row')}; the HTML page shows them all.")
    remarks = [*saved_outside_rows(report, rows), *element_counts(table.tree)]
    return blocks + [f"{_prose(sentence)}." for sentence in remarks]


def _cell(cell: Cell, optimizers: tuple[str, ...], norm: float | None) -> str:
    text = "-"
    if cell.outcomes:
        text = _prose(cell.text(optimizers))
    if cell.state == "applied":
        text = f"**{text}**"
    if norm is not None:
        written = number(norm)
        if not math.isfinite(norm):
            written = f"**{written}**"
        text += f", norm {written}"
    return text


def _measures(report: Report, table: Table, depth: int | None) -> list[str]:
    pairs = [
        [f"{_name(cosine.first)} and {_name(cosine.second)}", f"{cosine.value:+.2f}", _name(cosine.row)]
        for cosine in cosines(report, table)
    ]
    blocks = [_grid(["between", "cosine", "on"], pairs[:_MOST_COSINES])]
    if len(pairs) > _MOST_COSINES:
        blocks.append(f"And {len(pairs) - _MOST_COSINES:,} more, none lower.")
    saved = [[_name(name), size, count] for name, size, count in saved_for_backward(report, depth)]
    return [*blocks, _grid(["saved for backward", "size", "in"], saved)]


def _trends(report: Report, table: Table, depth: int | None) -> list[str]:
    if not report.history.iterations:
        return []
    headings = ["first", "last", span_of(report)]
    losses = [[_name(name), *cells] for name, *cells in loss_trends(report, table)]
    rows = [[_name(name), *cells, ratio] for (name, *cells), ratio in row_trends(report, shown_rows(table, depth))]
    return [_grid(["value", *headings], losses), _grid(["gradient norm", *headings, "update / weight"], rows)]


def _saving_lines(report: Report) -> list[str]:
    found = saving_lines(report)
    rows = []
    for line in found[:_MOST_LINES]:
        place = _name(location(line.site)) if line.site else line.place()
        source = _name(shorten(clean(line.source), _LONGEST_SOURCE) or "-")
        rows.append([place, source, byte_size(line.bytes), _name(line.layers or "-"), _prose(line.fate)])
    blocks = [_grid(["saved at", "source", "size", "in", "then"], rows)]
    if found[_MOST_LINES:]:
        blocks.append(other_lines(found[_MOST_LINES:]))
    return blocks


def _grid(headings: list[str], rows: list[list[str]]) -> str:
    if not rows:
        return ""
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _sentence(text: str) -> str:
    return "".join(_code(piece) if is_code else _prose(piece) for piece, is_code in split_code(text))


def _prose(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", clean(text))


def _name(text: str) -> str:
    """Inside a table, parsers disagree about a pipe in a code span; they agree about an escaped one in prose."""
    if "|" in text or text.endswith("\\"):
        return _prose(text)
    return _code(text)


def _code(text: str) -> str:
    text = clean(text)
    if text and "`" not in text:
        return f"`{text}`"
    ticks = "`" * (_longest_ticks(text) + 1)
    return f"{ticks} {text} {ticks}"


def _fenced(lines: list[str], language: str) -> str:
    body = "\n".join(map(clean, lines))
    fence = "`" * max(3, _longest_ticks(body) + 1)
    return f"{fence}{language}\n{body}\n{fence}"


def _longest_ticks(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)
