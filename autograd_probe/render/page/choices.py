"""Lists the losses that a reader can pick, and writes the buttons that pick them.

Any element that belongs to some choices lists their indices in `data-loss`. choices.js dims it while another is picked.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from autograd_probe.render.columns import Column, losses_of, with_terms
from autograd_probe.render.page.markup import Markup, breakable, tag
from autograd_probe.render.palette import loss_colours
from autograd_probe.render.strings import runs
from autograd_probe.render.table import Table
from autograd_probe.report_data import Report


@dataclass
class Choice:
    """A choice is a column of the table, or a further loss that gets a column only while it is picked."""

    column: Column
    kind: str  # column, inner (a term or a member of a column) or sum (of columns)
    related: list[int]  # the table's columns that it is, lies in, or is made of
    names: set[str]  # its losses, and their terms at every level


class Choices:
    """The table's columns come first, so they keep their indices."""

    def __init__(self, report: Report, table: Table, loss: str | None) -> None:
        self._by_name = {entry.name: entry for entry in report.losses}
        self.all = [Choice(column, "column", [i], self._names_in(column)) for i, column in enumerate(table.columns)]
        self._columns_of = self._indices_by_name()
        self._add_inner_terms(table.columns)
        if loss is None:
            self._add_sums()
        self._choices_of = self._indices_by_name()

    def _names_in(self, column: Column) -> set[str]:
        return {term.name for term in with_terms(column.losses, self._by_name)}

    def _indices_by_name(self) -> dict[str, list[int]]:
        indices = defaultdict(list)
        for index, choice in enumerate(self.all):
            for name in choice.names:
                indices[name].append(index)
        return dict(indices)

    def _add_inner_terms(self, columns: list[Column]) -> None:
        """Each sum is followed by its own terms."""
        taken = {column.name for column in columns}
        seen = set()
        pending = losses_of(columns)[::-1]
        while pending:
            term = pending.pop()
            if term.name in seen:
                continue
            seen.add(term.name)
            pending += [self._by_name[name] for name in reversed(term.terms) if name in self._by_name]
            if term.name not in taken:
                column = Column(term.name, [term])
                self.all.append(Choice(column, "inner", self._columns_of[term.name], self._names_in(column)))

    def _add_sums(self) -> None:
        for loss in self._by_name.values():
            if loss.name not in self._columns_of:
                column = Column(loss.name, [loss])
                names = self._names_in(column)
                related = {index for name in names for index in self._columns_of.get(name, ())}
                self.all.append(Choice(column, "sum", sorted(related), names))

    def having(self, names: Iterable[str]) -> str:
        """Return `data-loss` for what belongs to these losses: the choices that are or contain one of them."""
        indices = {index for name in names for index in self._choices_of.get(name, ())}
        return spans(sorted(indices))

    def colour_of(self, name: str) -> str:
        """A term has the colour of its column."""
        if name not in self._columns_of:
            return "var(--faint)"
        fill, _ = loss_colours(self._columns_of[name][0])
        return fill

    def badge(self, index: int) -> Markup:
        """Only the table's own columns have numbers."""
        choice = self.all[index]
        if choice.kind != "column":
            return swatch(self.colour_of(choice.column.name))
        fill, ink = loss_colours(index)
        return tag("span", str(index + 1), class_="badge", style=f"background:{fill};color:{ink}")


def spans(indices: list[int]) -> str:
    """Write rising indices as choices.js reads them, such as `0-11 14-14`. A trunk may have hundreds of losses."""
    return " ".join(f"{run[0]}-{run[-1]}" for run in runs(indices)) or "none"


def swatch(colour: str) -> Markup:
    return tag("span", class_="swatch", style=f"background:{colour}")


def loss_chooser(choices: Choices) -> Markup:
    if len(choices.all) < 2:
        return Markup()
    buttons: dict[str, list[Markup]] = {"column": [], "sum": [], "inner": []}
    for index, choice in enumerate(choices.all):
        name = choice.column.name
        related = " ".join(map(str, choice.related))
        radio = _radio(str(index), aria_label=name, data_kind=choice.kind, data_related=related)
        buttons[choice.kind].append(tag("label", radio, choices.badge(index), tag("span", breakable(name))))
    groups = [tag("div", tag("label", _radio("all", checked="checked"), "all losses"), *buttons["column"])]
    for kind, title in (("inner", "inside them"), ("sum", "sums")):
        if buttons[kind]:
            groups.append(tag("div", tag("span", title, class_="faint"), *buttons[kind], class_="further"))
    return tag("div", *groups, id="losses", class_="scripted", role="radiogroup", aria_label="Follow one loss")


def _radio(value: str, **attributes: str) -> Markup:
    # The address says what is picked. A browser that restored the buttons on its own would contradict it.
    return tag("input", type="radio", name="loss", value=value, autocomplete="off", **attributes)
