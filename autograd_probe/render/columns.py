"""Chooses the losses that a view shows as columns, and writes each sum of losses as a formula."""

from collections import defaultdict
from dataclasses import dataclass

from autograd_probe.render.patterns import Patterns, Template, template
from autograd_probe.render.strings import clean
from autograd_probe.report_data import Loss, Report

_ROOMY = 6  # up to this many columns, three numbered losses that fare differently are worth a column each


@dataclass
class Column:
    """A column of the flow table shows one loss, or a family of numbered ones such as `stage_*`."""

    name: str
    losses: list[Loss]

    @property
    def is_measured(self) -> bool:
        return any(loss.norms or loss.nan_norms or loss.infinite_norms for loss in self.losses)


@dataclass
class Formula:
    """A loss, written as the sum of its terms."""

    loss: Loss
    terms: list[str]  # a family is one entry

    @property
    def text(self) -> str:
        name = self.loss.name
        spells_its_terms = _is_source_text(name) and all(term in name for term in self.terms)
        if not self.terms or spells_its_terms:
            return name
        first, *others = self.terms
        text = f"-{first}" if first in self.loss.subtracted else first
        for term in others:
            sign = "-" if term in self.loss.subtracted else "+"
            text += f" {sign} {term}"
        return f"{name} = {text}"


def choose_columns(report: Report, loss: str | None = None) -> list[Column]:
    """Return a column for each outermost named term, or those of the one loss or family that is asked for."""
    by_name = {entry.name: entry for entry in report.losses}
    if loss is not None and loss in by_name:
        return [Column(loss, [by_name[loss]])]
    outermost = _outermost(by_name)
    columns = _fold_families(outermost, Patterns(entry.name for entry in outermost))
    if loss is None:
        return columns
    for column in columns:
        if column.name == loss:
            return [Column(member.name, [member]) for member in column.losses]
    raise ValueError(f"no loss is named {loss!r}; the losses are: {clean(', '.join(by_name)) or '(none)'}")


def losses_of(columns: list[Column]) -> list[Loss]:
    return [loss for column in columns for loss in column.losses]


def formulas(report: Report, loss: str | None = None) -> list[Formula]:
    """Return a formula for each loss that backward was called on, and for each term that is a sum itself."""
    by_name = {entry.name: entry for entry in report.losses}
    if loss is None:
        shown = [entry for entry in by_name.values() if entry.root]
        shown += [entry for entry in by_name.values() if entry.terms and not entry.root]
    else:
        shown = losses_of(choose_columns(report, loss))
        inner = with_terms(shown, by_name)[len(shown) :]
        shown += [entry for entry in inner if entry.terms]
    patterns = Patterns(by_name)
    found = []
    for entry in shown:
        terms = _fold_families(_terms(entry, by_name), patterns)
        found.append(Formula(entry, [term.name for term in terms]))
    return found


def with_terms(losses: list[Loss], by_name: dict[str, Loss]) -> list[Loss]:
    """Return these losses, followed by their terms at every level."""
    found = list(losses)
    seen = {loss.name for loss in losses}
    for loss in found:  # the list grows as it is read
        for term in loss.terms:
            if term in by_name and term not in seen:
                seen.add(term)
                found.append(by_name[term])
    return found


def _terms(loss: Loss, by_name: dict[str, Loss]) -> list[Loss]:
    return [by_name.get(name) or Loss(name) for name in dict.fromkeys(loss.terms)]


def _outermost(by_name: dict[str, Loss]) -> list[Loss]:
    """Replace each sum by its terms, down to the first ones that the user has given a name."""
    used_as_terms = {term for loss in by_name.values() for term in loss.terms}
    shown: dict[str, Loss] = {}
    opened: set[str] = set()
    for start in by_name.values():
        if start.name in used_as_terms and not start.root:
            continue
        pending = [start]
        while pending:
            loss = pending.pop()
            terms = [by_name[name] for name in loss.terms if name in by_name]
            # A root that other losses are built from is a name that the user thinks in.
            opens = loss.name not in used_as_terms if loss is start else _is_source_text(loss.name)
            if not opens or all(term.root for term in terms):
                shown.setdefault(loss.name, loss)
            elif loss.name not in opened:
                opened.add(loss.name)
                if _knows_more_than_terms(loss, terms):
                    shown.setdefault(loss.name, loss)
                pending += reversed(terms)
    return list((shown or by_name).values())


def _knows_more_than_terms(loss: Loss, terms: list[Loss]) -> bool:
    """Where no term was followed to a parameter, only their sum's column can show that it is trained."""
    unknown_fates = [fate for term in terms for fate in term.fates if fate.state == "unknown"]
    not_followed = {name for fate in unknown_fates for name in fate.parameters}
    reached_by_terms = {name for term in terms for name in term.reaches}
    return not (not_followed - reached_by_terms).isdisjoint(loss.reaches)


def _is_source_text(name: str) -> bool:
    """Tell whether the name is an expression, as it is for a sum that no variable held."""
    return any(mark in name for mark in (" + ", " - ", " * ", "sum("))


def _fold_families(losses: list[Loss], patterns: Patterns) -> list[Column]:
    """Give each loss a column, except that losses whose names differ only in a number may share one."""
    families: dict[Template, dict[str, Loss]] = defaultdict(dict)
    for loss in losses:
        families[template(loss.name)][loss.name] = loss
    is_crowded = len(losses) > _ROOMY
    columns = []
    for family in families.values():
        if _shares_a_column(list(family.values()), is_crowded):
            for pattern, names in patterns.cover(list(family)):
                columns.append(Column(pattern, [family[name] for name in names]))
        else:
            columns += [Column(name, [loss]) for name, loss in family.items()]
    position = {loss.name: index for index, loss in enumerate(losses)}
    return sorted(columns, key=lambda column: position[column.losses[0].name])


def _shares_a_column(family: list[Loss], is_crowded: bool) -> bool:
    if len(family) == 3:
        return is_crowded or all(loss.fates == family[0].fates for loss in family)
    return len(family) > 3
