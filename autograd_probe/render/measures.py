"""Sums gradient norms and cosines from parameters up to the modules that the views show."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass

from autograd_probe.render.columns import Column, losses_of, with_terms
from autograd_probe.render.strings import some
from autograd_probe.render.table import Row, Table
from autograd_probe.report_data import Loss, Overlap, Report


@dataclass
class Cosine:
    """The cosine between two losses' gradients, over the parameters of one row."""

    first: str
    second: str
    row: str
    value: float


def norms_of(loss: Loss) -> dict[str, float]:
    """Return the loss's gradient norm for each parameter, including those that are NaN or infinite."""
    if not loss.nan_norms and not loss.infinite_norms:
        return loss.norms
    return loss.norms | dict.fromkeys(loss.infinite_norms, math.inf) | dict.fromkeys(loss.nan_norms, math.nan)


def joint_norm(norms: Collection[float]) -> float:
    """Return the norm of several tensors from theirs. `hypot` alone would let an infinity hide a NaN."""
    if any(map(math.isnan, norms)):
        return math.nan
    return math.hypot(*norms)


def row_norms(row: Row, columns: list[Column]) -> list[float | None]:
    """Return the norm of each column's gradient over the row, or None where it was not measured."""
    parameters = row.parameters()
    return [column_norm(column, parameters) for column in columns]


def column_norm(column: Column, parameters: list[str]) -> float | None:
    """A family of losses is given the norm of its largest member, and NaN counts as the largest."""
    norms = []
    for by_parameter in filter(None, map(norms_of, column.losses)):
        measured = [by_parameter[name] for name in parameters if name in by_parameter]
        if measured:
            norms.append(joint_norm(measured))
    return max(norms, key=lambda norm: (math.isnan(norm), norm), default=None)


def number(value: float, digits: int = 3) -> str:
    if math.isnan(value):
        return "NaN"
    return f"{value:.{digits}g}"


def cosines(report: Report, table: Table) -> list[Cosine]:
    """Return a cosine for each pair with a shown loss in it and each row that both reach, the most opposed first.

    Where a gradient is zero or not finite, it has no direction, and so no cosine.
    """
    if not report.overlaps:
        return []
    row_of = {name: row for row in table.rows for name in row.parameters()}
    latest = {loss.name: _by_row(norms_of(loss), row_of, joint_norm) for loss in report.losses}
    found = []
    for overlap in _shown_overlaps(report, table):
        first, second = overlap.losses
        norms = latest | {name: _by_row(then, row_of, joint_norm) for name, then in overlap.norms.items()}
        for row, dot in _by_row(overlap.dots, row_of, sum).items():
            scale = norms.get(first, {}).get(row, 0.0) * norms.get(second, {}).get(row, 0.0)
            if 0 < scale < math.inf:
                value = max(-1.0, min(1.0, dot / scale))  # rounding can take it past 1
                found.append(Cosine(first, second, row.name, value))
    return sorted(found, key=lambda cosine: cosine.value)


def _by_row(values: dict[str, float], row_of: dict[str, Row], join: Callable[[list[float]], float]) -> dict[Row, float]:
    by_row = defaultdict(list)
    for name, value in values.items():
        if name in row_of:
            by_row[row_of[name]].append(value)
    return {row: join(own) for row, own in by_row.items()}


def _shown_overlaps(report: Report, table: Table) -> list[Overlap]:
    """Choose the pairs to show. A sum speaks for its terms, unless the table has opened it.

    So with the columns `outputs.loss` and `z_loss`, those two are compared, and the terms of `outputs.loss` only with
    each other.
    """
    by_name = {loss.name: loss for loss in report.losses}
    columns = {loss.name for loss in losses_of(table.columns)}
    shown = {loss.name for loss in with_terms(losses_of(table.columns), by_name)}

    def inside(name: str) -> set[str]:
        return {term.name for term in with_terms([by_name.get(name) or Loss(name)], by_name)} - {name}

    overlaps = []
    spoken_for = set()
    for overlap in report.overlaps:
        if len(overlap.losses) != 2 or shown.isdisjoint(overlap.losses):
            continue
        first, second = overlap.losses
        if columns.isdisjoint(inside(first) | inside(second)):
            overlaps.append(overlap)
            pairs = itertools.product({first, *inside(first)}, {second, *inside(second)})
            spoken_for |= set(map(frozenset, pairs)) - {frozenset(overlap.losses)}
    return [overlap for overlap in overlaps if frozenset(overlap.losses) not in spoken_for]


def unmeasured(table: Table) -> list[str]:
    """Return a sentence for each reason why `measure=True` gave no norms."""
    reasons = defaultdict(list)
    for loss in losses_of(table.columns):
        if loss.not_measured:
            reasons[loss.not_measured].append(loss.name)
    return [f"not measured: {some(names, 4)}: {reason}" for reason, names in reasons.items()]
