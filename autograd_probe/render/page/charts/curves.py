"""Draws each loss and term over time. Each has a chart of its own, since their sizes differ by powers of ten."""

import math
import sys

from autograd_probe.render.measures import number
from autograd_probe.render.page.charts.layers import Values
from autograd_probe.render.page.charts.run import Run, latest
from autograd_probe.render.page.choices import Choices, swatch
from autograd_probe.render.page.markup import Markup, narrow_name, tag
from autograd_probe.render.trends import as_floats
from autograd_probe.report_data import Report

_SHOWN = 20
_MOST = 100  # those after the first few are folded away
_WIDTH, _HEIGHT = 1000, 100
_LOGARITHMIC_FROM = 100  # times the smallest value
_LEAST_SPAN = 0.1  # of the largest value


def curves(report: Report, choices: Choices, run: Run) -> list[Markup]:
    """The sums come first, then the table's columns, then the terms inside those."""
    sums_first = sorted(choices.all, key=lambda choice: choice.kind != "sum")
    names = dict.fromkeys(loss.name for choice in sums_first for loss in choice.column.losses)
    series = {name: run.spread(as_floats(report.history.losses.get(name, []))) for name in names}
    charted = [name for name in names if latest(series[name]) is not None]
    if not charted or len(report.history.iterations) < 2:
        return []
    charts = [_chart(name, series[name], choices, run) for name in charted[:_MOST]]
    content = [tag("h3", "Losses and terms, times their weights"), tag("div", *charts[:_SHOWN], class_="charts")]
    if charts[_SHOWN:]:
        summary = tag("summary", f"{len(charts) - _SHOWN} more")
        content.append(tag("details", summary, tag("div", *charts[_SHOWN:], class_="charts")))
    if any(value is not None and not math.isfinite(value) for name in charted for value in series[name]):
        content.append(tag("p", "A red line stands for a sample that is NaN or infinite.", class_="key"))
    if charted[_MOST:]:
        remark = f"{len(charted) - _MOST:,} more are left out; ask for one with loss=."
        content.append(tag("p", remark, class_="faint"))
    return content


def _chart(name: str, values: Values, choices: Choices, run: Run) -> Markup:
    finite = [value for value in values if value is not None and math.isfinite(value)]
    low, high = _range(finite)
    is_logarithmic = low > 0 and high > low * _LOGARITHMIC_FROM
    labels = [number(high), number(low)]
    if is_logarithmic:
        labels.insert(1, "log")
    scale = [tag("span", label) for label in dict.fromkeys(labels) if finite]

    strokes, dots, breaks = "", "", ""
    pen = "M"
    for place, value in zip(run.by_time, values, strict=True):
        x = round(place * _WIDTH)
        if value is None:
            continue
        if math.isfinite(value):
            y = round(_HEIGHT * (1 - _height(value, low, high, is_logarithmic)))
            strokes += f"{pen}{x} {y}"
            dots += f"M{x} {y}h0"
            pen = "L"
        else:
            breaks += f"M{x} 0V{_HEIGHT}"
            pen = "M"
    paths = {"line": strokes, "dots": dots, "nonfinite": breaks}
    shapes = [tag("path", d=path, class_=look) for look, path in paths.items() if path]

    last = latest(values)
    assert last is not None
    colour = choices.colour_of(name)
    last_value = tag("samp", number(last), class_="" if math.isfinite(last) else "nonfinite")
    return tag(
        "figure",
        tag("figcaption", swatch(colour), tag("code", narrow_name(name)), last_value),
        tag("div", *scale, class_="scale"),
        run.plot("curve", name, shapes, f"0 0 {_WIDTH} {_HEIGHT}", [(name, values)]),
        run.ends(),
        style=f"--loss:{colour}",
        data_loss=choices.having([name]),
    )


def _range(finite: list[float]) -> tuple[float, float]:
    """Return the ends of the scale. A loss that hardly moves has to look flat, however it wobbles."""
    low, high = min(finite, default=0.0), max(finite, default=0.0)
    lack = _LEAST_SPAN * max(abs(low), abs(high)) - (high - low)
    if lack <= 0:
        return low, high
    return max(low - lack / 2, -sys.float_info.max), min(high + lack / 2, sys.float_info.max)


def _height(value: float, low: float, high: float, is_logarithmic: bool) -> float:
    """Return the value's place between `low` and `high`, from 0 to 1."""
    if is_logarithmic:
        value, low, high = math.log(value), math.log(low), math.log(high)
    span = high / 2 - low / 2  # halved, so that it can't overflow
    if not span:
        return 0.5
    return (value / 2 - low / 2) / span
