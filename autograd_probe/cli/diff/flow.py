"""Tells which losses came or went, and which cells of the flow table changed."""

from collections import defaultdict
from typing import NamedTuple

from autograd_probe.cli.diff.parts import Parts
from autograd_probe.render.cells import PLACED_STATES, WORDS
from autograd_probe.render.columns import with_terms
from autograd_probe.render.locations import brief_location
from autograd_probe.render.patterns import Patterns, covered
from autograd_probe.render.strings import some
from autograd_probe.report_data import STATE_RANKS, Loss, Report

_MOST_LOSSES = 6  # in one sentence


class _Cell(NamedTuple):
    state: str = ""  # empty if the parameter has no part in the loss
    by: tuple[str, ...] = ()
    place: str = ""  # it is shown, but never compared

    def words(self, names_optimizers: bool) -> str:
        words = WORDS.get(self.state, self.state) or "no part in it"
        if names_optimizers:
            words += " by " + " and ".join(name.removeprefix("by ") for name in self.by)
        return f"{words} at {self.place}" if self.place else words


def loss_changes(old: Report, new: Report) -> list[str]:
    sentences = [*_only_in(new, old, "new"), *_only_in(old, new, "gone")]
    known = {loss.name for loss in old.losses} & {loss.name for loss in new.losses}
    for earlier, later in _namesakes(old, new):
        # A term that came or went has its own sentence.
        for term in dict.fromkeys(name for name in (*earlier.terms, *later.terms) if name in known):
            was, now = _sign(earlier, term), _sign(later, term)
            if was != now:
                sentences.append(f"{term} in {later.name}: {was} -> {now}")
    return sentences


def _only_in(report: Report, other: Report, change: str) -> list[str]:
    known = {loss.name for loss in other.losses}
    by_reach = defaultdict(list)
    for loss in report.losses:
        if loss.name not in known:
            by_reach[frozenset(loss.reaches)].append(loss.name)
    parts = Parts(report)
    return [
        f"{change}: {_listed(names, report)}, reaching {parts.named(reach) or 'nothing'}"
        for reach, names in by_reach.items()
    ]


def _sign(loss: Loss, term: str) -> str:
    if term not in loss.terms:
        return "left out"
    return "subtracted" if term in loss.subtracted else "added"


def cell_changes(old: Report, new: Report) -> list[str]:
    """Losses whose cells changed in the same way for the same parameters share a sentence."""
    shared = {parameter.name for parameter in old.parameters} & {parameter.name for parameter in new.parameters}
    shared -= _idle_experts(old) | _idle_experts(new)
    changes = {later.name: _changed_cells(earlier, later, shared) for earlier, later in _namesakes(old, new)}
    by_name = {loss.name: loss for loss in new.losses}
    losses_by_change = defaultdict(list)
    for name, own in changes.items():
        _, *terms = with_terms([by_name[name]], by_name)
        told_by_terms = {parameter for term in terms for parameter in changes.get(term.name, ())}
        parameters_by_change = defaultdict(set)
        for parameter, change in own.items():
            if parameter not in told_by_terms:
                parameters_by_change[change].add(parameter)
        for change, parameters in parameters_by_change.items():
            losses_by_change[change, frozenset(parameters)].append(name)
    parts = Parts(new)
    return [
        f"{_listed(losses, new)} on {parts.named(parameters)}: {change}"
        for (change, parameters), losses in losses_by_change.items()
    ]


def _idle_experts(report: Report) -> set[str]:
    """Return the parameters that a router happened not to choose, for which the report has only a note."""
    if report.iterations < 2:  # then every unreached parameter has only a note
        return set()
    notes = [each for each in report.findings if (each.code, each.severity) == ("unreached-parameter", "note")]
    uncut = [note for note in notes if all(site.role != "cut" for site in note.sites)]
    return {name for note in uncut for name in note.parameters}


def _changed_cells(earlier: Loss, later: Loss, parameters: set[str]) -> dict[str, str]:
    old, new = _cells(earlier), _cells(later)
    changes = {}
    for name in old | new:
        was, now = old.get(name, _Cell()), new.get(name, _Cell())
        if name in parameters and (was.state, was.by) != (now.state, now.by):
            only_optimizers_differ = was.state == now.state
            changes[name] = f"{was.words(only_optimizers_differ)} -> {now.words(only_optimizers_differ)}"
    return changes


def _cells(loss: Loss) -> dict[str, _Cell]:
    cells: dict[str, _Cell] = {}
    for fate in sorted(loss.fates, key=lambda fate: (STATE_RANKS[fate.state], fate.by)):
        place = brief_location(fate.site) if fate.site and fate.state in PLACED_STATES else ""
        for name in fate.parameters:
            cell = cells.setdefault(name, _Cell(fate.state, (), place))
            if fate.by and fate.state == cell.state and fate.by not in cell.by:
                cells[name] = cell._replace(by=(*cell.by, fate.by))
    return cells


def _namesakes(old: Report, new: Report) -> list[tuple[Loss, Loss]]:
    earlier = {loss.name: loss for loss in old.losses}
    return [(earlier[loss.name], loss) for loss in new.losses if loss.name in earlier]


def _listed(losses: list[str], report: Report) -> str:
    return some(list(covered(losses, Patterns(loss.name for loss in report.losses))), _MOST_LOSSES)
