"""Keeps the samples of a run, spread over all of it, in bounded space."""

from __future__ import annotations

import collections
import math
import weakref
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import cast

from autograd_probe import events
from autograd_probe.analysis.clock import Clock
from autograd_probe.analysis.losses import Losses, LossRecord
from autograd_probe.analysis.rounds import Round, Rounds
from autograd_probe.analysis.timeline import Timeline

MOST_COLUMNS = 128
ALWAYS_KEPT = 3  # the first so many
RECENT_MEASURES = 12  # sampled steps whose dot products are kept
UNREAD = -1.0  # no norm is negative


@dataclass(eq=False)
class Column:
    """All that was read in one iteration. The norms lie in arrays, since a model may have thousands of parameters."""

    round: Round
    losses: dict[LossRecord, float] = field(default_factory=dict)
    shares: dict[LossRecord, tuple[list[events.Parameter], array[float]]] = field(default_factory=dict)
    is_finite: bool = True
    parameters: tuple[events.Parameter, ...] = ()  # one that two optimizers step comes twice, and the later counts
    # For each of them, the norms of its gradient, of its weights and of their change, or UNREAD
    gradients: array[float] = field(default_factory=lambda: array("d"))
    sizes: array[float] = field(default_factory=lambda: array("d"))
    changes: array[float] = field(default_factory=lambda: array("d"))

    @property
    def iteration(self) -> int:
        return self.round.iteration

    @property
    def has_norms(self) -> bool:
        return bool(self.parameters)

    def add_norms(self, sample: events.Sample) -> None:
        self.parameters += tuple(sample.parameters)
        self.gradients += _packed(sample.gradients)
        self.sizes += _packed(sample.sizes)
        self.changes += _packed(sample.changes)
        self.is_finite &= math.isfinite(sum(filter(None, sample.gradients)) + sum(sample.losses.values()))

    def gradient_of(self) -> dict[events.Parameter, float]:
        return dict(zip(self.parameters, self.gradients, strict=True))

    def unsampled(self) -> set[events.Parameter]:
        """Return the parameters that were stepped in this iteration, though their optimizer had no sample due."""
        stepped = [step.parameters for step in self.round.steps if not step.again]
        return set().union(*stepped).difference(self.parameters)


def _packed(norms: Sequence[float | None]) -> array[float]:
    if None in norms:
        norms = [UNREAD if norm is None else norm for norm in norms]
    return array("d", cast("Sequence[float]", norms))


class History:
    def __init__(self, clock: Clock, losses: Losses, timeline: Timeline) -> None:
        self.rounds = Rounds(clock, timeline)
        self.columns: list[Column] = []  # in order
        self.checked = 0  # the iterations in which gradients were read, including those that were dropped since
        self.changed: dict[Column, None] = {}  # since they were last handed out; a writer takes them from here
        self.has_writer = False
        # What measure=True found before each of the latest sampled steps
        self.measures: collections.deque[list[events.Measured]] = collections.deque(maxlen=RECENT_MEASURES)
        self._clock = clock
        self._losses = losses
        self._measured: dict[object, events.Measured] = {}  # since the latest update, the last for each loss
        self._measured_before: weakref.WeakKeyDictionary[object, list[events.Measured]] = weakref.WeakKeyDictionary()

    def on_measured(self, event: events.Measured) -> None:
        if event.norms and len(self._measured) < MOST_COLUMNS:
            self._measured[tuple((root.name, root.stack) for root in event.flow.roots)] = event

    def on_step(self, event: events.Step) -> None:
        self.rounds.add_step(event)
        if self._measured:
            self._hand_over_measures(event)

    def on_hand_update(self, event: events.HandUpdate) -> None:
        self.rounds.add_hand_update(event)
        if self._measured:
            self._hand_over_measures(event)

    def _hand_over_measures(self, update: events.Step | events.HandUpdate) -> None:
        self._measured_before[update] = list(self._measured.values())
        self._measured.clear()

    def on_sample(self, event: events.Sample) -> None:
        its_round = self.rounds.of(event.update)
        if its_round is None:  # this probe was not recording then
            return
        measures = self._measured_before.pop(event.update, None)
        column = self._column_of(its_round)
        self.checked += bool(event.parameters) and not column.has_norms
        column.add_norms(event)
        for term, value in event.losses.items():
            record = self._losses.known_record(term)
            if record is not None:
                column.losses[record] = column.losses.get(record, 0.0) + value
        if measures and not event.update.skipped:
            self.measures.append(measures)
            for record, norms in self._norms_by_record(measures):
                column.shares[record] = list(norms), array("d", norms.values())
        if self.has_writer:
            self.changed[column] = None

    def _norms_by_record(
        self, measures: list[events.Measured]
    ) -> Iterator[tuple[LossRecord, dict[events.Parameter, float]]]:
        for measured in measures:
            for term, norms in measured.norms.items():
                record = self._losses.known_record(term)
                if record is not None:
                    yield record, norms

    def _column_of(self, its_round: Round) -> Column:
        for column in reversed(self.columns[-2:]):
            if column.round is its_round:
                return column
        if self.columns and its_round.iteration <= self.columns[-1].iteration:
            # The clock began anew, as when steps follow updates by hand, or it missed a new optimizer's first step.
            self.columns = [column for column in self.columns if column.iteration < its_round.iteration]
        self.columns.append(Column(its_round))
        if len(self.columns) > MOST_COLUMNS:
            self._drop_one()
        return self.columns[-1]

    def _drop_one(self) -> None:
        """Drop the column whose neighbours are closest, but neither side of the moment when the run diverged."""
        columns = self.columns
        spoiled = next((index for index, column in enumerate(columns) if not column.is_finite), -1)
        candidates = [index for index in range(ALWAYS_KEPT, len(columns) - 2) if index not in (spoiled - 1, spoiled)]
        del columns[min(candidates, key=lambda index: columns[index + 1].iteration - columns[index - 1].iteration)]

    def take_changed(self, is_final: bool) -> list[Column]:
        """Hand out the changed columns to which no more will come: other optimizers and a device have had their say."""
        ready = [column for column in self.changed if is_final or column.iteration < self._clock.total - 2]
        for column in ready:
            del self.changed[column]
        return ready
