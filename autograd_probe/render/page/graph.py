"""Puts the pictures on the page: the flow graph, one for each inner term, and the way to an error."""

import re

from autograd_probe.render.layout import GraphvizMissingError, LayoutError
from autograd_probe.render.page.choices import Choices, spans
from autograd_probe.render.page.markup import Markup, tag
from autograd_probe.render.picture import error_svg, flow_svg
from autograd_probe.render.table import Table, flow_table
from autograd_probe.report_data import Finding, Report

# An inner term's picture starts a process, and folds the whole model once more.
_MOST_TERM_PICTURES = 16
_MOST_TENSORS_FOLDED = 12_000  # for all of them together
_WIDTH = re.compile(r'<svg width="(\d+)pt"')
_ZOOMS = (("out", "−", "Zoom out"), ("in", "+", "Zoom in"), ("fit", "Fit", "Fit to the window"))


def error_picture(finding: Finding) -> Markup:
    try:
        svg = error_svg(finding)
    except (GraphvizMissingError, LayoutError):  # the lines beside it say the same, and the graph's section says why
        return Markup()
    label = "The way from the loss to the failure"
    return tag("figure", _sheet(svg), class_="picture", role="img", aria_label=label)


def graph_section(report: Report, table: Table, choices: Choices, depth: int | None) -> Markup:
    try:
        whole = _sheet(flow_svg(report, table, depth), data_choice="all")
    except GraphvizMissingError as error:
        return _not_drawn(str(error))
    except LayoutError as error:
        return _not_drawn(error.summary)
    sheets, remarks = _inner_terms(report, choices, depth)
    buttons = [tag("button", sign, type="button", data_zoom=zoom, aria_label=name) for zoom, sign, name in _ZOOMS]
    label = "Flow graph; + and - zoom, 0 fits"
    return tag(
        "section",
        tag("div", tag("h2", "Graph"), tag("div", *buttons, class_="scripted"), class_="heading"),
        *remarks,
        tag("div", whole, class_="picture", tabindex="0", role="group", aria_label=label),
        *sheets,
        id="graph",
    )


def _inner_terms(report: Report, choices: Choices, depth: int | None) -> tuple[list[Markup], list[Markup]]:
    """Return the pictures that graph.js swaps in, and a remark for the terms that get none."""
    inner = [(index, choice) for index, choice in enumerate(choices.all) if choice.kind == "inner"]
    room = min(_MOST_TERM_PICTURES, _MOST_TENSORS_FOLDED // max(len(report.parameters), 1))
    sheets = []
    for index, choice in inner[:room]:
        name = choice.column.name
        try:
            svg = flow_svg(report, flow_table(report, name, depth), depth)
        except LayoutError:
            break
        sheets.append(tag("template", _sheet(svg, choices.colour_of(name), data_choice=str(index))))
    undrawn = [index for index, _ in inner[len(sheets) :]]
    if not undrawn:
        return sheets, []
    remark = "This shows the column that the term is a part of. To draw the term alone, save the report with loss=."
    return sheets, [tag("p", remark, class_="faint", hidden="hidden", data_only=spans(undrawn))]


def _sheet(svg: str, colour: str = "", **attributes: str) -> Markup:
    """The styles need the picture's own width, to keep it from shrinking until it can't be read."""
    style = [f"--width:{width}pt" for width in _WIDTH.findall(svg)]
    if colour:
        style.append(f"--loss:{colour}")
    return tag("div", Markup(svg), class_="sheet", style=";".join(style), **attributes)


def _not_drawn(reason: str) -> Markup:
    return tag("section", tag("h2", "Graph"), tag("p", f"Not drawn: {reason}."), id="graph")
