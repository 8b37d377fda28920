"""Sums a run's history up in a line for each term and each row of the flow table."""

from __future__ import annotations

import math
from typing import NamedTuple

from autograd_probe.render.columns import losses_of
from autograd_probe.render.measures import joint_norm, number
from autograd_probe.render.table import Row, Table
from autograd_probe.report_data import Report, Series

FEWEST_SAMPLES = 3
_BARS = "▁▂▃▄▅▆▇█"
_WIDTH = 12  # bars


class Trend(NamedTuple):
    name: str
    first: str
    last: str
    bars: str


def as_floats(series: Series) -> list[float | None]:
    return [None if value is None else float(value) for value in series]


def span_of(report: Report) -> str:
    iterations = report.history.iterations
    return f"iterations {iterations[0]:,} to {iterations[-1]:,}"


def loss_trends(report: Report, table: Table) -> list[Trend]:
    """Return those of the table's terms, after the losses that they are a part of."""
    shown = {loss.name for loss in losses_of(table.columns)}
    sums = [loss.name for loss in report.losses if loss.root and not shown.isdisjoint(loss.terms)]
    names = dict.fromkeys([*sums, *(loss.name for loss in losses_of(table.columns))])
    trends = (_trend(name, report.history.losses.get(name, []), is_logarithmic=False) for name in names)
    return list(filter(None, trends))


def row_trends(report: Report, rows: list[Row]) -> list[tuple[Trend, str]]:
    """Return each row's gradient norm, with the latest ratio of its update to its weights."""
    trends = []
    for row in rows:
        trend = _trend(row.name, row_gradients(report, row), is_logarithmic=True)
        ratios = [ratio for ratio in as_floats(report.history.updates.get(row.name, [])) if ratio is not None]
        if trend is not None:
            trends.append((trend, number(ratios[-1], digits=2) if ratios else "-"))
    return trends


def row_gradients(report: Report, row: Row) -> Series:
    """Return the row's gradient norms. The history has only the default table's rows, so others are added up."""
    recorded = report.history.gradients
    if row.name in recorded or any(branch.name not in recorded for branch in row.branches):
        return recorded.get(row.name, [])
    series: Series = []
    for values in zip(*(as_floats(recorded[branch.name]) for branch in row.branches), strict=True):
        read = [value for value in values if value is not None]
        series.append(joint_norm(read) if len(read) == len(values) else None)
    return series


def _trend(name: str, series: Series, is_logarithmic: bool) -> Trend | None:
    values = [value for value in as_floats(series) if value is not None]
    if len(values) < FEWEST_SAMPLES:
        return None
    count = min(len(values), _WIDTH)
    picked = [values[round(position * (len(values) - 1) / (count - 1))] for position in range(count)]
    for index, value in enumerate(values):  # a sample that is not finite must not fall between two bars
        if not math.isfinite(value):
            picked[round(index * (count - 1) / (len(values) - 1))] = value
    if is_logarithmic:
        floor = min((value for value in picked if value > 0), default=1.0) / 10  # stands for zero
        picked = [math.log(value or floor) if value >= 0 else value for value in picked]
    return Trend(name, number(values[0]), number(values[-1]), _bars(picked))


def _bars(values: list[float]) -> str:
    """A value that is not finite reads `!`."""
    finite = list(filter(math.isfinite, values))
    low, high = min(finite, default=0.0), max(finite, default=0.0)
    step = (high - low) / (len(_BARS) - 1) or 1.0
    return "".join(_BARS[round((value - low) / step)] if math.isfinite(value) else "!" for value in values)
