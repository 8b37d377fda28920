"""Writes what was saved for backward for the page, by line and by module."""

from autograd_probe.render.locations import location
from autograd_probe.render.memory import SavingLine, other_lines, saved_for_backward, saving_lines
from autograd_probe.render.page.markup import Markup, breakable, listing, tag
from autograd_probe.report_data import Report
from autograd_probe.words import byte_size

_SHOWN = 8
_MOST_LINES = 64  # those after the first few are folded away
_HEADINGS = ("saved at", "size", "in", "then")


def memory_section(report: Report) -> Markup:
    content = []
    lines = saving_lines(report)
    rows = [_line(line, lines[0].bytes) for line in lines[:_MOST_LINES]]
    if rows:
        content.append(listing(_HEADINGS, rows[:_SHOWN], "Saved memory by line"))
    if rows[_SHOWN:]:
        summary = tag("summary", other_lines(lines[_SHOWN:]))
        content.append(tag("details", summary, listing(_HEADINGS, rows[_SHOWN:], "Saved memory at more lines")))
    if lines[_MOST_LINES:]:
        content.append(tag("p", f"Only the {_MOST_LINES} largest lines are listed.", class_="faint"))
    modules = [tag("tr", *(tag("td", breakable(text)) for text in row)) for row in saved_for_backward(report)]
    if modules:
        content.append(listing(("saved for backward", "size", "in"), modules, "Saved memory by module"))
    if not content:
        return Markup()
    return tag("section", tag("h2", "Memory"), *content, id="memory")


def _line(line: SavingLine, largest: int) -> Markup:
    place = location(line.site) if line.site else "unseen lines"
    percent = 100 * max(line.bytes, 0) // max(largest, 1)
    return tag(
        "tr",
        tag("td", tag("code", breakable(line.source)), tag("div", breakable(place), class_="place")),
        tag("td", byte_size(line.bytes), class_="bar", style=f"--share:{percent}%"),
        tag("td", breakable(line.layers or "-")),
        tag("td", breakable(line.fate)),
    )
