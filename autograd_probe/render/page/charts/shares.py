"""Draws each term's share of a module's gradient over time: its norm there, over the sum of all terms' norms."""

import math
from collections import Counter

from autograd_probe.render.page.charts.layers import Values
from autograd_probe.render.page.charts.run import Run, latest
from autograd_probe.render.page.choices import Choices, swatch
from autograd_probe.render.page.markup import Markup, narrow_name, tag
from autograd_probe.render.table import Table
from autograd_probe.render.tree import Branch, walk
from autograd_probe.render.trends import as_floats
from autograd_probe.report_data import Loss, Report

_MOST_CHARTS = 16
_FEW_CHARTS = 4  # with fewer rows than this, their outer modules get charts too
_MOST_TERMS = 12  # in one chart; the smallest are joined
_NAMED_TERMS = 4  # under a chart
_HEIGHT = 200
_TINTS = (100, 62, 35, 80, 48)  # percent, for terms that have one colour


class Shares:
    def __init__(self, report: Report, table: Table, choices: Choices, run: Run) -> None:
        self._shares = report.history.shares
        self._table = table
        self._choices = choices
        self._run = run
        # Only the finest terms, since a sum's norm would count its parts again.
        terms = [loss for loss in report.losses if loss.name in self._shares and not loss.terms]
        self._cleared = {term.name: _cleared(term) for term in terms}
        self._reached = {term.name: set(term.reaches) for term in terms}
        self._colours = _tinted({term.name: choices.colour_of(term.name) for term in terms})

    def parts(self) -> list[Markup]:
        places = self._contested({row.name: row.branches for row in self._table.rows})
        if len(places) < _FEW_CHARTS:
            outer = walk(self._table.tree, lambda branch: branch.level < 2)
            places |= self._contested({branch.name: [branch] for branch in outer})
        if not places:
            return []
        charts = [self._chart(name, terms) for name, terms in list(places.items())[:_MOST_CHARTS]]
        key = "A share is a term's gradient norm over the sum of all terms' norms. The figures are the latest sample's."
        if len(places) > _MOST_CHARTS:
            key += f" {len(places) - _MOST_CHARTS:,} more modules are left out."
        heading = tag("h3", "Each term's share of a module")
        return [heading, tag("div", *charts, class_="charts"), tag("p", key, class_="key")]

    def _contested(self, modules: dict[str, list[Branch]]) -> dict[str, list[str]]:
        """Return the modules that several terms train, each with those terms. A cleared gradient trains nothing."""
        contested = {}
        for name, branches in modules.items():
            measured = [term for term in self._reached if name in self._shares[term]]
            if len(measured) > 1:
                parameters = {branch.name for branch in walk(branches) if branch.parameter}
                terms = [term for term in measured if (parameters & self._reached[term]) - self._cleared[term]]
                if len(terms) > 1:
                    contested[name] = terms
        return contested

    def _chart(self, module: str, terms: list[str]) -> Markup:
        percents = _percents({term: self._run.spread(as_floats(self._shares[term][module])) for term in terms})
        shapes = []
        floors = [0.0] * len(self._run.iterations)
        for term, values in percents.items():
            path = ""
            for x, value in enumerate(values):
                if value is not None and math.isfinite(value):
                    bottom, top = _level(floors[x]), _level(floors[x] + value)
                    floors[x] += value
                    if top != bottom:
                        path += f"M{x + 0.5} {bottom}V{top}"
            style = f"stroke:{self._colour(term)}"
            shapes.append(tag("path", d=path, style=style, data_loss=self._choices.having([term])))
        spoiled = {x for values in percents.values() for x, value in enumerate(values) if value and math.isnan(value)}
        if spoiled:
            path = "".join(f"M{x + 0.5} 0V{_HEIGHT}" for x in sorted(spoiled))
            shapes.append(tag("path", d=path, class_="nonfinite"))
        box = f"0 0 {len(self._run.iterations)} {_HEIGHT}"
        return tag(
            "figure",
            tag("figcaption", tag("code", narrow_name(module))),
            self._run.plot("shares", f"shares of {module}", shapes, box, list(percents.items())),
            self._run.ticks(3),
            self._largest(percents),
            data_loss=self._choices.having(terms),
        )

    def _colour(self, term: str) -> str:
        return self._colours.get(term, "var(--rule)")

    def _largest(self, percents: dict[str, Values]) -> Markup:
        lasts = {term: latest(values) or 0.0 for term, values in percents.items()}
        ordered = _largest_first(percents)
        entries = []
        for term in ordered[:_NAMED_TERMS]:
            share = tag("samp", "NaN", class_="nonfinite")
            if math.isfinite(lasts[term]):
                share = tag("samp", f"{lasts[term]:.3g}%")
            name = tag("code", narrow_name(term))
            entries.append(tag("li", swatch(self._colour(term)), name, share, data_loss=self._choices.having([term])))
        if ordered[_NAMED_TERMS:]:
            entries.append(tag("li", f"and {len(ordered) - _NAMED_TERMS} more", class_="faint"))
        return tag("ul", *entries)


def _cleared(term: Loss) -> set[str]:
    return {name for fate in term.fates if fate.state == "cleared" for name in fate.parameters}


def _tinted(colours: dict[str, str]) -> dict[str, str]:
    """The terms of one column have its colour, so each gets another tint of it."""
    used: Counter[str] = Counter()
    tinted = {}
    for term, colour in colours.items():
        tinted[term] = f"color-mix(in srgb,{colour} {_TINTS[used[colour] % len(_TINTS)]}%,var(--paper))"
        used[colour] += 1
    return tinted


def _percents(norms: dict[str, Values]) -> dict[str, Values]:
    """Beside a norm that is not finite, the others have no share."""
    totals = [sum(filter(None, sample)) for sample in zip(*norms.values(), strict=True)]
    percents = {term: list(map(_percent, values, totals)) for term, values in norms.items()}
    if len(percents) <= _MOST_TERMS:
        return percents
    smallest = [percents.pop(term) for term in _largest_first(percents)[_MOST_TERMS - 1 :]]
    joined: Values = [sum(filter(None, sample)) or None for sample in zip(*smallest, strict=True)]
    return percents | {f"{len(smallest)} others": joined}


def _largest_first(percents: dict[str, Values]) -> list[str]:
    """Order the terms by their shares over the whole run. One that was ever NaN comes before those that weren't."""

    def weight(term: str) -> tuple[bool, float]:
        shares = list(filter(None, percents[term]))
        return any(map(math.isnan, shares)), sum(filter(math.isfinite, shares))

    return sorted(percents, key=weight, reverse=True)


def _percent(norm: float | None, total: float) -> float | None:
    if norm is not None and not math.isfinite(norm):
        return math.nan
    if norm is None or not 0 < total < math.inf:
        return None
    return 100 * min(max(norm / total, 0), 1)


def _level(percent: float) -> int:
    return round(_HEIGHT * (1 - percent / 100))
