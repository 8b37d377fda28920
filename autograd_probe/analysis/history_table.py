"""Sums the samples of single parameters up to modules and rows, and writes them as the report's series."""

from __future__ import annotations

import collections
import math
from collections.abc import Mapping, Sequence

from autograd_probe import events, report_data
from autograd_probe.analysis.history import UNREAD, Column
from autograd_probe.analysis.losses import LossRecord

Rows = Mapping[str, Sequence[str]]  # the parameters in each row of the flow table
_LEVELS_WITH_SHARES = 2  # each term has its own series, so not every layer gets them


def history_table(
    columns: list[Column], loss_names: Mapping[LossRecord, str], rows: Rows, *, rows_only: bool = False
) -> report_data.History:
    """With `rows_only`, the layers in the rows get no series of their own, which would take most of the time."""
    groups = _Groups(rows, rows_only)
    losses, gradients, updates = [], [], []
    shares: dict[str, list[dict[str, float]]] = collections.defaultdict(lambda: [{} for _ in columns])
    for index, column in enumerate(columns):
        losses.append(_losses(column, loss_names))
        norms, ratios = _norms_and_ratios(column, groups)
        gradients.append(norms)
        updates.append(ratios)
        for record, (parameters, values) in column.shares.items():
            if record in loss_names:
                by_group = groups.norms(tuple(parameters), values)
                shares[loss_names[record]][index] = {name: by_group[name] for name in by_group if name in groups.large}
    return report_data.History(
        iterations=[column.iteration for column in columns],
        losses=_series(losses),
        gradients=_series(gradients),
        updates=_series(updates),
        shares={name: _series(samples) for name, samples in shares.items()},
    )


class _Groups:
    """Knows the names under which a parameter counts: its row, and all modules above it or else its own."""

    def __init__(self, rows: Rows, rows_only: bool) -> None:
        self.large = set(rows)  # the rows and the outer modules
        self._row_of = {parameter: row for row, parameters in rows.items() for parameter in parameters}
        self._names: dict[events.Parameter, list[str]] = {}
        self._rows_only = rows_only
        self._positions: dict[tuple[events.Parameter, ...], dict[str, list[int]]] = {}

    def of(self, parameter: events.Parameter) -> list[str]:
        row = self._row_of.get(parameter.name)
        if row is None:  # an input that requires grad, of which the report says nothing
            return []
        if self._rows_only:
            return [row]
        if parameter not in self._names:
            names = [module.name for module in reversed(parameter.lineage())] or [parameter.name]
            self.large.update(names[:_LEVELS_WITH_SHARES])
            self._names[parameter] = list(dict.fromkeys([*names, row]))
        return self._names[parameter]

    def norms(self, parameters: tuple[events.Parameter, ...], norms: Sequence[float]) -> dict[str, float]:
        """Return the norm of each group, over those of its parameters that were read."""
        groups = self._positions.get(parameters) or self._positions.setdefault(parameters, self._grouped(parameters))
        norms = list(norms)  # an array would make a new float each time that one is looked at
        if UNREAD in norms:
            groups = {name: [each for each in some if norms[each] != UNREAD] for name, some in groups.items()}
        norm_at = norms.__getitem__
        return {name: math.hypot(*map(norm_at, positions)) for name, positions in groups.items() if positions}

    def _grouped(self, parameters: tuple[events.Parameter, ...]) -> dict[str, list[int]]:
        """Return the positions of each group's parameters. Of one that comes twice, the later counts."""
        groups = collections.defaultdict(list)
        for parameter, position in {parameter: position for position, parameter in enumerate(parameters)}.items():
            for name in self.of(parameter):
                groups[name].append(position)
        return groups


def _losses(column: Column, loss_names: Mapping[LossRecord, str]) -> dict[str, float]:
    values: dict[str, float] = collections.defaultdict(float)
    for record, value in column.losses.items():
        if record in loss_names:
            values[loss_names[record]] += value
    return values


def _norms_and_ratios(column: Column, groups: _Groups) -> tuple[dict[str, float], dict[str, float]]:
    """A norm needs all of a group's gradients. A ratio is taken over those of its weights whose change is known."""
    norms = groups.norms(column.parameters, column.gradients)
    sizes = groups.norms(column.parameters, column.sizes)
    changes = groups.norms(column.parameters, column.changes)
    ratios = {name: changes[name] / size for name, size in sizes.items() if size}
    unread = []
    if UNREAD in column.gradients:
        unread = [parameter for parameter, norm in column.gradient_of().items() if norm == UNREAD]
    for parameter in (*unread, *column.unsampled()):
        for name in groups.of(parameter):
            norms.pop(name, None)
    return norms, ratios


def _series(samples: list[dict[str, float]]) -> dict[str, report_data.Series]:
    names = dict.fromkeys(name for sample in samples for name in sample)
    return {name: [_written(sample.get(name)) for sample in samples] for name in names}


def _written(value: float | None) -> report_data.Value:
    if value is None:
        return None
    if math.isfinite(value):
        return float(f"{value:.6g}")
    return "nan" if math.isnan(value) else "inf"
