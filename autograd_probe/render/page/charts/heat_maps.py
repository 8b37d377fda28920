"""Draws each layer's gradient norm and update ratio over time, as two heat maps with the same rows."""

import itertools
import math
from collections import defaultdict

from autograd_probe.render.measures import number
from autograd_probe.render.page.charts.layers import Layer, Values, choose_layers
from autograd_probe.render.page.charts.run import Run, latest
from autograd_probe.render.page.choices import Choices
from autograd_probe.render.page.markup import Markup, tag
from autograd_probe.render.table import Table
from autograd_probe.render.tree import walk
from autograd_probe.report_data import Report

_ROWS = 24
_FINER_ROWS = 256
_FINER_CELLS = 12_000  # in each of the finer maps, which keeps a long run's page small
_SHADES = 16
_FEWEST_DECADES = 2  # so that noise doesn't look like change
_OUTLIERS = 0.02  # at either end; one explosion would otherwise make all the rest look alike
_SPECIAL = {"zero": "0", "nonfinite": "NaN, inf"}  # the looks that are no shade, with their words


class HeatMaps:
    def __init__(self, report: Report, table: Table, choices: Choices, run: Run) -> None:
        self._history = report.history
        self._tree = table.tree
        self._choices = choices
        self._run = run
        self._reached = {loss.name: set(loss.reaches) for loss in report.losses}
        self._blamed = [(set(each.parameters), each.code) for each in report.findings if each.severity != "note"]

    def parts(self) -> list[Markup]:
        series = self._history.updates | self._history.gradients
        layers = choose_layers(self._tree, series, _ROWS)
        if not layers:
            return []
        content = [tag("h3", "Layers"), self._pair(layers)]
        most = min(_FINER_ROWS, _FINER_CELLS // len(self._run.iterations))
        finer = choose_layers(self._tree, series, max(most, _ROWS))
        if len(finer) > len(layers):
            content.append(tag("details", tag("summary", f"Finer, in {len(finer)} rows"), self._pair(finer)))
        key = "Each column is one sample, and samples lie closer at the start. An empty cell was not read."
        if any(parameters for parameters, _ in self._blamed):
            key += " ⚑ marks a layer that a warning or an error names."
        if any(len(layer.branches) > 1 for layer in (*layers, *finer)):
            key += " A row of several layers shows their joint norm and their largest ratio."
        return [*content, tag("p", key, class_="key")]

    def _pair(self, layers: list[Layer]) -> Markup:
        labels = [self._label(layer) for layer in layers]
        norms = [layer.values(self._history.gradients, lambda norms: math.hypot(*norms)) for layer in layers]
        ratios = [layer.values(self._history.updates, max) for layer in layers]
        maps = []
        for title, rows in (("gradient norm", norms), ("update / weight", ratios)):
            if any(rows):
                named = [(layer.name, self._run.spread(row)) for layer, row in zip(layers, rows, strict=True)]
                maps.append(self._map(title, labels, named))
        return tag("div", *maps, class_="maps")

    def _label(self, layer: Layer) -> Markup:
        parameters = {branch.name for branch in walk(layer.branches) if branch.parameter}
        losses = [name for name, reached in self._reached.items() if not reached.isdisjoint(parameters)]
        codes = dict.fromkeys(code for blamed, code in self._blamed if not blamed.isdisjoint(parameters))
        return tag(
            "li",
            tag("bdi", layer.name),
            title=", ".join([layer.name, *codes]),
            class_="blamed" if codes else "",
            data_loss=self._choices.having(losses),
        )

    def _map(self, title: str, labels: list[Markup], rows: list[tuple[str, Values]]) -> Markup:
        low, high = _decades([value for _, values in rows for value in values])
        strokes: dict[str, str] = defaultdict(str)
        for y, (_, values) in enumerate(rows):
            x = 0
            for look, alike in itertools.groupby(_look(value, low, high) for value in values):
                width = len(list(alike))
                if look:
                    strokes[look] += f"M{x} {y}h{width}"
                x += width
        shapes = []
        for look, path in strokes.items():
            if look in _SPECIAL:  # it is struck through as well, so that it doesn't depend on colour alone
                shapes += [tag("path", d=path, class_=look), tag("path", d=path, class_=f"{look} strike")]
            else:
                shapes.append(tag("path", d=path, style=look))
        box = f"0 -0.5 {len(self._run.iterations)} {len(rows)}"
        return tag(
            "figure",
            tag("figcaption", tag("b", title), _legend(low, high, set(strokes))),
            tag("ul", *labels, class_="names"),
            self._run.plot("heat", title, shapes, box, rows),
            tag("ul", *(_last(values) for _, values in rows), class_="lasts", aria_label="Latest values"),
            self._run.ticks(5),
        )


def _decades(values: Values) -> tuple[int, int]:
    """Return the powers of ten between which the shades run."""
    ordered = sorted(value for value in values if value is not None and 0 < value < math.inf) or [1.0]
    skipped = int(len(ordered) * _OUTLIERS)
    high = math.ceil(math.log10(ordered[-1 - skipped]))
    low = math.floor(math.log10(ordered[skipped]))
    return min(low, high - _FEWEST_DECADES), high


def _look(value: float | None, low: int, high: int) -> str:
    """Return the style of a cell's shade, or the class of a value that has none."""
    if value is None:
        return ""
    if not math.isfinite(value):
        return "nonfinite"
    if value <= 0:
        return "zero"
    shade = math.floor(_SHADES * (math.log10(value) - low) / (high - low))
    return _shade_style(min(max(shade, 0), _SHADES - 1))


def _shade_style(shade: int) -> str:
    return f"--level:{shade / (_SHADES - 1):.2f}"


def _legend(low: int, high: int, looks: set[str]) -> Markup:
    ramp = tag("span", *(tag("i", style=_shade_style(shade)) for shade in range(_SHADES)), class_="ramp")
    entries = [tag("span", number(float(f"1e{low}")), ramp, number(float(f"1e{high}")))]
    entries += [tag("span", tag("i", class_=look), words) for look, words in _SPECIAL.items() if look in looks]
    return tag("span", *entries, class_="legend")


def _last(values: Values) -> Markup:
    value = latest(values)
    if value is None:
        return tag("li", "-")
    return tag("li", number(value), class_="" if math.isfinite(value) else "nonfinite")
