"""Writes the flow table for the page. Its rows are HTML, and what they unfold to is data for table.js."""

import math

from autograd_probe.render.cells import MARKS, MEANINGS, WORDS, Cell
from autograd_probe.render.columns import Formula, formulas, losses_of
from autograd_probe.render.elements import element_counts
from autograd_probe.render.locations import location
from autograd_probe.render.measures import number, row_norms, unmeasured
from autograd_probe.render.memory import OUTSIDE_ROWS
from autograd_probe.render.page.choices import Choices
from autograd_probe.render.page.markup import Markup, breakable, data_script, scrolling, tag
from autograd_probe.render.page.table_data import TableData, cell_parts
from autograd_probe.render.summary import table_limits
from autograd_probe.render.table import Row, Table
from autograd_probe.report_data import Report
from autograd_probe.words import byte_size

_ROOMY = 7  # with more columns, headings stand upright and `applied` is only its mark
_DECADES = 4  # of gradient norm, from the hottest cell to a cold one


def flow_section(report: Report, table: Table, choices: Choices, loss: str | None) -> Markup:
    heading = [tag("h2", "Which loss trains what")]
    if table.rows:
        heading.append(_filter_box())
        content = _Grid(report, table, choices).parts()
    else:
        content = [tag("p", "No parameter takes part.")]
    limits = table_limits(report, losses_of(table.columns))
    return tag(
        "section",
        tag("div", *heading, class_="heading"),
        tag("ul", *(_formula(formula, choices) for formula in formulas(report, loss)), class_="formulas"),
        *content,
        *(tag("p", breakable(f"{sentence}."), class_="elements") for sentence in element_counts(table.tree)),
        *(tag("p", tag("b", f"{lead.capitalize()}: "), breakable(sentence)) for lead, sentence in limits),
        *(tag("p", breakable(sentence), class_="faint") for sentence in unmeasured(table)),
        id="flow",
    )


def _filter_box() -> Markup:
    hints = {"placeholder": "Filter by name or class", "aria_label": "Filter rows"}
    return tag("input", type="search", id="filter", class_="scripted", autocomplete="off", **hints)


def _formula(formula: Formula, choices: Choices) -> Markup:
    place = location(formula.loss.site) if formula.loss.site else ""
    return tag(
        "li",
        tag("code", breakable(formula.text)),
        " ",
        tag("span", breakable(place), class_="place"),
        data_loss=choices.having([formula.loss.name, *formula.loss.terms]),
    )


def _class_of(row: Row) -> str:
    """Return the class of the row's modules, if they all have the same."""
    classes = {branch.type for branch in row.branches}
    return classes.pop() if len(classes) == 1 else ""


class _Grid:
    """The table itself, with its key and its data."""

    def __init__(self, report: Report, table: Table, choices: Choices) -> None:
        self._table = table
        self._choices = choices
        self._data = TableData(report, table, choices)
        self._norms = {row: row_norms(row, table.columns) for row in table.rows}
        measured = [norm for norms in self._norms.values() for norm in norms if norm is not None]
        self._largest = max(filter(math.isfinite, measured), default=0.0)
        self._has_nonfinite = not all(map(math.isfinite, measured))
        self._saved = {row: self._data.saved_in(row.branches) for row in table.rows}

    def parts(self) -> list[Markup]:
        bodies = [tag("tbody", self._row(row)) for row in self._table.rows]
        look = "compact" if len(self._table.columns) > _ROOMY else ""
        longest = max(len(row.name) + len(_class_of(row)) for row in self._table.rows)
        grid = tag("table", tag("thead", self._head()), *bodies, self._foot(), class_=look, style=f"--name:{longest}")
        scale = {"largest": self._largest, "decades": _DECADES}
        return [
            scrolling(grid, "Losses by modules"),
            tag("p", id="matches", role="status", class_="faint"),
            self._key(),
            data_script("branches", self._data.for_script() | scale),
        ]

    def _head(self) -> Markup:
        headings = [tag("th", "module", scope="col")]
        for index, column in enumerate(self._table.columns):
            title = tag("div", self._choices.badge(index), tag("span", breakable(column.name)))
            headings.append(tag("th", title, scope="col", data_column=str(index)))
        headings.append(tag("th", "stepped by", scope="col"))
        if self._data.saved_in_all:
            headings.append(tag("th", "saved", scope="col"))
        return tag("tr", *headings)

    def _row(self, row: Row) -> Markup:
        optimizers = row.routing.optimizers
        name = [tag("span", breakable(row.name))]
        if _class_of(row):
            name.append(tag("small", _class_of(row)))
        cells = [tag("th", *name, scope="row")]
        for index, cell in enumerate(row.routing.cells):
            cells.append(self._cell(index, cell, optimizers, self._norms[row][index]))
        cells.append(tag("td", ", ".join(optimizers) or "-", class_="optimizers"))
        if self._data.saved_in_all:
            cells.append(self._size(self._saved[row]))
        return tag("tr", *cells)

    def _cell(self, index: int, cell: Cell, optimizers: tuple[str, ...], norm: float | None) -> Markup:
        look, mark, words = cell_parts(cell, optimizers)
        content = []
        if mark:
            content.append(tag("i", mark, aria_hidden="true"))
        content.append(tag("span", words, class_="word" if words == "applied" else ""))  # a compact table hides it
        style = ""
        if norm is not None:
            content.append(tag("samp", number(norm)))
            if math.isfinite(norm):
                style = f"--heat:{self._heat(norm):.2f}"
            else:
                look += " nonfinite"
        return tag("td", *content, class_=look, data_column=str(index), style=style)

    def _heat(self, norm: float) -> float:
        """Return a cell's shade on a logarithmic scale, from 0 for a small norm to 1 for the largest."""
        if norm <= 0:
            return 0.0
        decades_below = math.log10(self._largest) - math.log10(norm)
        return max(0.0, 1 - decades_below / _DECADES)

    def _size(self, size: int) -> Markup:
        if size <= 0:
            return tag("td", "-", class_="bar")
        return tag("td", byte_size(size), class_="bar", style=f"--share:{100 * size // self._data.saved_in_all}%")

    def _foot(self) -> Markup:
        """A module that is split into rows saves tensors of its own, and so does one without parameters."""
        rest = self._data.saved_in_all - sum(self._saved.values())
        if rest <= 0:
            return Markup()
        gap = tag("td", colspan=str(len(self._table.columns) + 1))
        return tag("tfoot", tag("tr", tag("th", OUTSIDE_ROWS, scope="row"), gap, self._size(rest)))

    def _key(self) -> Markup:
        """Explain the marks that this table uses."""
        cells = [cell for row in self._table.rows for cell in row.routing.cells]
        used = {outcome.state for cell in cells for outcome, _ in cell.outcomes}
        entries = [(f"{MARKS[state]} {WORDS.get(state, state)}", MEANINGS[state]) for state in MARKS if state in used]
        if any(not cell.outcomes for cell in cells):
            entries.append(("-", "it has no part in this loss"))
        if self._largest:
            coldest = number(self._largest / 10**_DECADES)
            entries.append(("shade", f"the gradient norm, from {coldest} or less to {number(self._largest)}"))
        if self._has_nonfinite:
            entries.append(("⚠\ufe0e NaN, inf", "the gradient is not finite"))
        if self._data.saved_in_all:
            entries.append(("saved", "what the module kept for backward"))
        terms = (tag("div", tag("dt", word), tag("dd", meaning)) for word, meaning in entries)
        return tag("dl", *terms, class_="key")
