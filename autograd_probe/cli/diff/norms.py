"""Tells which norms changed more than tenfold.

Norms drift during training, so only the same iteration of both runs is compared. One batch can be an outlier, so a
change has to last for a few samples.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from autograd_probe.cli.diff.parts import Parts
from autograd_probe.render.measures import joint_norm, norms_of, number
from autograd_probe.render.tree import Branch, walk
from autograd_probe.render.trends import as_floats
from autograd_probe.report_data import Loss, Report, Series

_FACTOR = 10
_LASTING = 3  # samples in a row


class _Reading(NamedTuple):
    """One norm in both runs."""

    iteration: int
    was: float
    now: float

    @property
    def change(self) -> str:
        """How it changed, which is empty for tenfold or less."""
        if math.isfinite(self.was) != math.isfinite(self.now):
            return "became NaN or infinite" if math.isfinite(self.was) else "became finite"
        if self.now > _FACTOR * self.was:
            return "grew"
        if self.was > _FACTOR * self.now:
            return "shrank"
        return ""

    @property
    def factor(self) -> float:
        small, large = sorted((self.was, self.now))
        return large / small if 0 < small <= large else math.inf


_Readings = dict[Branch, list[_Reading]]


class Norms:
    def __init__(self, old: Report, new: Report) -> None:
        self._old, self._new = old, new
        self._parts = Parts(new)
        self._iterations = sorted({*old.history.iterations} & {*new.history.iterations})
        # A single bias may get only rounding noise, so a layer counts as a whole.
        self._modules = [each for each in walk(self._parts.tree) if not (each.parameter and each.parameter.module)]
        self._readings = {
            "gradient norm": self._in_history(old.history.gradients, new.history.gradients),
            "update / weight": self._in_history(old.history.updates, new.history.updates),
        }
        earlier = {loss.name: loss for loss in old.losses}
        for loss in new.losses:
            if loss.name in earlier and not (loss.terms and earlier[loss.name].terms):  # a sum follows its terms
                self._readings[f"gradient norm of {loss.name}"] = self._of_term(earlier[loss.name], loss)

    def scope(self) -> str:
        """Say in which iterations the norms were compared."""
        compared = {each.iteration for norm in self._readings.values() for series in norm.values() for each in series}
        if not compared:
            return "Norms were not compared: the runs have none for the same layer and iteration."
        if len(compared) == 1:
            return f"Norms were compared in iteration {min(compared):,}."
        return f"Norms were compared in {len(compared):,} iterations from {min(compared):,} to {max(compared):,}."

    def changes(self) -> list[str]:
        return [sentence for name, norm in self._readings.items() for sentence in self._sentences(name, norm)]

    def _in_history(self, old: Mapping[str, Series], new: Mapping[str, Series]) -> _Readings:
        readings = {}
        for module in self._modules:
            if module.name in old and module.name in new:
                was, now = _by_iteration(old[module.name], self._old), _by_iteration(new[module.name], self._new)
                shared = [iteration for iteration in self._iterations if iteration in was and iteration in now]
                readings[module] = [_Reading(iteration, was[iteration], now[iteration]) for iteration in shared]
        return readings

    def _of_term(self, earlier: Loss, later: Loss) -> _Readings:
        """Without a history, as after a backward with no step, there are still the latest iteration's norms."""
        old, new = self._old, self._new
        readings = self._in_history(old.history.shares.get(later.name, {}), new.history.shares.get(later.name, {}))
        was, now = norms_of(earlier), norms_of(later)
        if readings or not was or not now or old.iterations != new.iterations:
            return readings
        for module in self._modules:
            names = [name for name in _parameters_in([module]) if name in was and name in now]
            if names:
                norms = [joint_norm([by_name[name] for name in names]) for by_name in (was, now)]
                readings[module] = [_Reading(max(new.iterations - 1, 0), *norms)]
        return readings

    def _sentences(self, norm: str, readings: _Readings) -> list[str]:
        """Write a sentence for each way of changing, on the innermost modules, with the starkest as an example."""
        by_change: dict[str, dict[Branch, _Reading]] = defaultdict(dict)
        for module, series in readings.items():
            for reading in _lasting_changes(series):
                by_change[reading.change].setdefault(module, reading)
        sentences = []
        for change, changed in by_change.items():
            innermost = [module for module in changed if not any(part in changed for part in walk(module.children))]
            starkest = max(innermost, key=lambda module: changed[module].factor)
            iteration, was, now = changed[starkest]
            place = self._parts.named(_parameters_in(innermost))
            example = f"{number(was)} -> {number(now)} in iteration {iteration:,}"
            if len(innermost) > 1:
                example = f"such as {starkest.name}: {example}"
            sentences.append(f"{norm} {change} on {place} ({example})")
        return sentences


def _lasting_changes(series: list[_Reading]) -> Iterator[_Reading]:
    """Yield the first reading of each stretch with one change. A run that ends in NaN counts, however late."""
    for change, alike in itertools.groupby(series, lambda reading: reading.change):
        stretch = list(alike)
        ends_spoiled = stretch[-1] is series[-1] and not math.isfinite(stretch[-1].was + stretch[-1].now)
        if change and (ends_spoiled or len(stretch) >= min(_LASTING, len(series))):
            yield stretch[0]


def _by_iteration(series: Series, report: Report) -> dict[int, float]:
    values = zip(report.history.iterations, as_floats(series), strict=True)
    return {iteration: value for iteration, value in values if value is not None}


def _parameters_in(modules: list[Branch]) -> list[str]:
    return [leaf.name for leaf in walk(modules) if leaf.parameter]
