"""Writes the cosines between terms' gradients for the page, the most opposed first."""

from autograd_probe.render.measures import Cosine, cosines
from autograd_probe.render.page.choices import Choices
from autograd_probe.render.page.markup import Markup, breakable, listing, tag
from autograd_probe.render.table import Table
from autograd_probe.report_data import Report

_SHOWN = 10
_MOST = 300  # those after the first few are folded away
_HEADINGS = ("between", "cosine", "on")


def cosines_section(report: Report, table: Table, choices: Choices) -> Markup:
    found = cosines(report, table)
    if not found:
        return Markup()
    rows = [_row(cosine, choices) for cosine in found[:_MOST]]
    content = [listing(_HEADINGS, rows[:_SHOWN], "Cosines")]
    if rows[_SHOWN:]:
        summary = tag("summary", f"{len(rows) - _SHOWN} more, none lower")
        content.append(tag("details", summary, listing(_HEADINGS, rows[_SHOWN:], "More cosines")))
    if found[_MOST:]:
        content.append(tag("p", f"The highest {len(found) - _MOST:,} are left out.", class_="faint"))
    meaning = tag("p", "At -1 two terms' gradients oppose each other, and at +1 they agree.", class_="faint")
    return tag("section", tag("h2", "Cosines"), meaning, *content, id="measures")


def _row(cosine: Cosine, choices: Choices) -> Markup:
    return tag(
        "tr",
        tag("td", breakable(f"{cosine.first} and {cosine.second}")),
        tag("td", f"{cosine.value:+.2f}"),
        tag("td", breakable(cosine.row)),
        data_loss=choices.having([cosine.first, cosine.second]),
    )
