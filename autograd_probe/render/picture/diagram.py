"""Decides what the flow graph shows: the losses, the boxes of modules, and each loss's arrows between them."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from autograd_probe.render.cells import home_file
from autograd_probe.render.columns import Column, losses_of, with_terms
from autograd_probe.render.elements import element_counts
from autograd_probe.render.locations import brief_location
from autograd_probe.render.measures import column_norm
from autograd_probe.render.patterns import Patterns
from autograd_probe.render.picture.order import reachable
from autograd_probe.render.picture.parts import Part, foldings, holders
from autograd_probe.render.picture.savings import saved_in_all, saved_in_boxes
from autograd_probe.render.summary import table_limits
from autograd_probe.render.table import Table
from autograd_probe.render.tree import walk
from autograd_probe.report_data import REACHING_STATES, Report
from autograd_probe.words import counted

MOST_LOSSES = 32
_ARROWS_PER_BOX = 3
_MOST_CUTS = 4  # that are drawn all the way, from where each loss meets them
_NAME = re.compile(r"[^\s(]+")  # a variable's name, as opposed to an expression


class Cuts(NamedTuple):
    """In a crowded picture, this node stands for all the ways on which one line cuts gradient off from one box."""

    target: Part
    place: str


End = Part | Cuts | int  # a number is a column's own node


class Arrow(NamedTuple):
    source: End
    target: Part
    kind: str = "flow"  # or cut, excluded, unknown or freed
    place: str = ""  # the line of a cut


@dataclass
class Diagram:
    """A diagram holds everything that is drawn in the flow graph, and nothing of how it looks."""

    columns: list[Column]
    captions: list[str]  # one for each column
    parts: list[Part]
    arrows: dict[Arrow, list[int]]  # with the columns that take each
    freed: set[Part]  # the boxes in which backward met a freed graph
    optimizer_types: dict[str, str]
    patterns: Patterns
    remarks: list[str]  # on what was left out
    facts: list[str]  # on the whole run, such as how much was saved for backward
    norms: dict[Arrow, dict[int, float]]  # by column: its gradient's norm in the box that the arrow enters
    saved: dict[Part, str]  # what each box saved for backward


def flow_diagram(report: Report, table: Table, depth: int | None, most: int) -> Diagram:
    """Choose the most faithful folding that has at most `most` boxes, and few enough arrows to read."""
    columns = table.columns[:MOST_LOSSES]
    remarks = []
    if len(columns) < len(table.columns):
        remarks.append(f"{counted(len(table.columns) - len(columns), 'more loss')} not drawn; ask for one with loss=.")
    is_folded_further = False
    for boxes in foldings(table.tree, report.edges, depth or 0, most):
        if len(boxes) <= most:
            part_of = {name: part for part in boxes for name in holders(part.branches)}
            arrows = _with_cuts_bundled(_arrows(report, columns, part_of), len(columns))
            between_boxes = sum(isinstance(arrow.source, Part) for arrow in arrows)
            if between_boxes <= _ARROWS_PER_BOX * most:
                break
        is_folded_further = True
    if is_folded_further:
        remarks.append("Too large to draw in full, so modules were folded further. The table has them all.")
    remarks += [f"{lead.capitalize()}: {sentence}." for lead, sentence in table_limits(report, losses_of(columns))]
    tidy = _tidied(arrows, boxes)
    return Diagram(
        columns=columns,
        captions=_captions(report, columns),
        parts=boxes,
        arrows=tidy,
        freed={part_of[edge.target] for edge in report.edges if edge.freed and edge.target in part_of},
        optimizer_types={update.optimizer: update.type for update in report.updates},
        patterns=Patterns(branch.name for branch in walk(table.tree)),
        remarks=remarks,
        facts=[f"{sentence}." for sentence in (*element_counts(table.tree), *saved_in_all(report))],
        norms=_norms(tidy, columns),
        saved=saved_in_boxes(report, boxes),
    )


def _norms(arrows: dict[Arrow, list[int]], columns: list[Column]) -> dict[Arrow, dict[int, float]]:
    """A norm is that of all of a loss's gradient in a box, so only one of the loss's arrows into that box bears it."""
    norms: dict[Arrow, dict[int, float]] = defaultdict(dict)
    written = set()
    for arrow, indices in arrows.items():
        measured = [index for index in indices if columns[index].is_measured and (index, arrow.target) not in written]
        if arrow.kind != "flow" or not measured:
            continue
        parameters = [leaf.name for leaf in walk(arrow.target.branches) if leaf.parameter]
        for index in measured:
            written.add((index, arrow.target))
            norm = column_norm(columns[index], parameters)
            if norm is not None:
                norms[arrow][index] = norm
    return dict(norms)


def _captions(report: Report, columns: list[Column]) -> list[str]:
    """Write what stands under each loss's name, such as `in total, line 30`."""
    home = home_file(report)
    sum_of = {term: loss.name for loss in reversed(report.losses) for term in loss.terms}
    captions = []
    for column in columns:
        first = column.losses[0]
        is_family = len(column.losses) > 1
        pieces = []
        if is_family:
            pieces.append(counted(len(column.losses), "loss"))
        if not first.root and _NAME.fullmatch(sum_of.get(first.name, "")):
            pieces.append(f"in {sum_of[first.name]}")
        if first.site and not is_family:
            pieces.append(brief_location(first.site, home))
        captions.append(", ".join(pieces))
    return captions


def _arrows(report: Report, columns: list[Column], part_of: dict[str, Part]) -> dict[Arrow, set[int]]:
    """Turn the report's edges between modules into arrows between boxes, each with the columns that take it."""
    by_name = {loss.name: loss for loss in report.losses}
    home = home_file(report)
    columns_of = defaultdict(set)
    for index, column in enumerate(columns):
        for term in with_terms(column.losses, by_name):
            columns_of[term.name].add(index)

    def columns_with(losses: list[str]) -> set[int]:
        return {index for name in losses for index in columns_of.get(name, ())}

    # A freed edge also carries the loss whose backward freed it, and that one got through.
    blamed = [name for finding in report.findings if finding.code == "graph-freed" for name in finding.losses]
    failed_columns = columns_with(blamed)
    arrows: dict[Arrow, set[int]] = defaultdict(set)
    for edge in report.edges:
        source, target = part_of.get(edge.source), part_of.get(edge.target)
        if target is None or source is target or (edge.source and source is None):
            continue
        followed = columns_with(edge.losses)
        for index in columns_with(edge.unknown) - followed:
            if "unknown" in target.states(index):
                arrows[Arrow(source or index, target, "unknown")].add(index)
            else:  # it is a sum, whose gradient arrives from one term or another
                followed.add(index)
        for index in followed:
            start = source or index
            if edge.cut:
                arrow = Arrow(start, target, "cut", brief_location(edge.cut, home))
            elif edge.freed and (not blamed or index in failed_columns):
                arrow = Arrow(start, target, "freed")
            else:
                arrow = Arrow(start, target)
            arrows[arrow].add(index)
    return arrows


def _with_cuts_bundled(arrows: dict[Arrow, set[int]], count: int) -> dict[Arrow, set[int]]:
    """A detector detaches its proposals once, and every later term meets that cut. It is drawn once, not for each."""
    cuts = defaultdict(list)
    for arrow in arrows:
        if arrow.kind == "cut":
            cuts[Cuts(arrow.target, arrow.place)].append(arrow)
    strokes = {node: sum(len(arrows[arrow]) for arrow in group) for node, group in cuts.items()}
    if sum(strokes.values()) <= _MOST_CUTS:
        return arrows
    bundled = dict(arrows)
    for node, group in cuts.items():
        if strokes[node] > 1:
            columns = node.target.columns_cut_at(node.place, count)
            for arrow in group:
                columns |= bundled.pop(arrow)
            bundled[Arrow(node, node.target, "cut", node.place)] = columns
    return bundled


def _tidied(arrows: dict[Arrow, set[int]], boxes: list[Part]) -> dict[Arrow, list[int]]:
    by_column = defaultdict(list)
    for arrow, indices in arrows.items():
        for index in indices:
            by_column[index].append(arrow)
    tidy = defaultdict(list)
    for index, own in sorted(by_column.items()):
        for arrow in _without_shortcuts(_stopped_by_inputs(own, index, boxes)):
            tidy[arrow].append(index)
    return tidy


def _stopped_by_inputs(arrows: list[Arrow], column: int, boxes: list[Part]) -> list[Arrow]:
    """`backward(inputs=...)` sends no gradient down a path that leads to none of the inputs."""
    before: dict[End, list[End]] = defaultdict(list)
    for arrow in arrows:
        if arrow.kind != "cut":
            before[arrow.target].append(arrow.source)
    live = reachable([part for part in boxes if part.states(column) & REACHING_STATES], before)
    idle = {part for part in boxes if part not in live and "excluded" in part.states(column)}
    kept = []
    for arrow in arrows:
        if arrow.source in idle:
            continue
        if arrow.target in idle and arrow.kind == "flow":
            arrow = arrow._replace(kind="excluded")
        kept.append(arrow)
    return kept


def _without_shortcuts(arrows: list[Arrow]) -> list[Arrow]:
    """Folding turns residual connections into arrows that skip a box, and those only tangle the picture."""
    after: dict[End, set[End]] = defaultdict(set)
    for arrow in arrows:
        if arrow.kind == "flow":
            after[arrow.source].add(arrow.target)
    kept = []
    for arrow in arrows:
        if arrow.kind == "flow":
            after[arrow.source].discard(arrow.target)
            if arrow.target in reachable([arrow.source], after):
                continue
            after[arrow.source].add(arrow.target)
        kept.append(arrow)
    return kept
