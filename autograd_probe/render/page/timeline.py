"""Writes the timeline for the page. A bracket spans from a save, or a backward that freed it, to its failed use."""

from autograd_probe.render.locations import brief_location, leading
from autograd_probe.render.page.markup import Markup, breakable, scrolling, tag
from autograd_probe.render.summary import iteration_title, moment_subject
from autograd_probe.report_data import Iteration, Moment

_ROLES = {
    "saved": "saved here",
    "write": "changed here",
    "freed": "freed here",
    "raised": "needed here; raised",
}


def timeline_section(timeline: list[Iteration]) -> Markup:
    iterations = [iteration for iteration in timeline if iteration.moments]
    if not iterations:
        return Markup()
    failed = [iteration for iteration in iterations if any(moment.role for moment in iteration.moments)]
    opened = failed[-1] if failed else max(iterations, key=lambda iteration: iteration.count)
    blocks = [_iteration(iteration, iteration is opened) for iteration in iterations]
    return tag("section", tag("h2", "Timeline"), *blocks, id="timeline")


def _iteration(iteration: Iteration, is_open: bool) -> Markup:
    marked = [index for index, moment in enumerate(iteration.moments) if moment.role]
    rows = [_moment(moment, _bracket_classes(index, marked)) for index, moment in enumerate(iteration.moments)]
    return tag(
        "details",
        tag("summary", iteration_title(iteration)),
        scrolling(tag("table", *rows), iteration_title(iteration)),
        open="open" if is_open else "",
    )


def _bracket_classes(index: int, marked: list[int]) -> list[str]:
    """Return the classes that draw this row's piece of the bracket from the first marked row to the last."""
    if len(marked) < 2 or not marked[0] <= index <= marked[-1]:
        return []
    if index == marked[0]:
        return ["span", "first"]
    if index == marked[-1]:
        return ["span", "last"]
    return ["span"]


def _moment(moment: Moment, classes: list[str]) -> Markup:
    place = tag("td")
    if moment.site:
        place = tag(
            "td", breakable(brief_location(moment.site)), title=leading(moment.site).source.strip(), class_="place"
        )
    if moment.role in _ROLES:
        classes = [*classes, moment.role]
    subject = tag("code", breakable(moment_subject(moment)))
    return tag(
        "tr",
        place,
        tag("th", moment.kind, scope="row"),
        tag("td", subject, " ", tag("span", breakable(moment.detail), class_="faint")),
        tag("td", _ROLES.get(moment.role, moment.role), class_="role"),
        class_=" ".join(classes),
    )
