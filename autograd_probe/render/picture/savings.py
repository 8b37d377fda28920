"""Words the memory that was saved for backward, for the boxes of the flow graph and for its legend."""

from autograd_probe.render.cells import home_file
from autograd_probe.render.memory import SavedByModule, saving_lines
from autograd_probe.render.picture.parts import Part
from autograd_probe.report_data import Report
from autograd_probe.words import byte_size

_MOST_LINES = 3
_SMALLEST_SHARE = 100  # a box that saves less than one part in so many says nothing of it


def saved_in_boxes(report: Report, boxes: list[Part]) -> dict[Part, str]:
    saved, home = SavedByModule(report), home_file(report)
    total = sum(module.saved_bytes for module in report.modules)
    phrases = {}
    for part in boxes:
        modules = saved.in_branches(part.branches)
        size = sum(module.saved_bytes for module in modules)
        if not size or size * _SMALLEST_SHARE < total:
            continue
        phrases[part] = f"saves {byte_size(size)}"
        line = saved.largest_line(modules)
        if line is None:
            continue
        if line.bytes < size:
            phrases[part] += f", {byte_size(line.bytes)} of it"
        phrases[part] += f" at {line.place(home)}"
    return phrases


def saved_in_all(report: Report) -> list[str]:
    """The boxes leave out what is saved between them and by the losses, so this sentence gives the whole."""
    lines, home = saving_lines(report), home_file(report)
    if not lines:
        return []
    places = [f"{byte_size(line.bytes)} at {line.place(home)}" for line in lines[:_MOST_LINES]]
    total = byte_size(sum(line.bytes for line in lines))
    moment = "For the largest backward"
    if any(finding.code == "out-of-memory" for finding in report.findings):
        moment = "When memory ran out"
    return [f"{moment}, {total} was saved, with {', '.join(places)}"]
