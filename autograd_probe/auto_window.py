"""Decides which iterations `steps="auto"` records: the first, ever rarer samples, and those with news."""

from __future__ import annotations

import collections
from collections.abc import Callable
from dataclasses import dataclass, field

from autograd_probe import events
from autograd_probe.analysis.clock import Clock
from autograd_probe.report_data import Finding
from autograd_probe.source.lines import Line

FIRST = 4  # so many iterations are always recorded
USUAL_GAP = 101  # gaps between samples triple up to this; a prime keeps them out of step with a program's periods
SAMPLES_AT_MOST = 64  # in a long run, a gap is this part of the run so far
FIRST_LONG_SAMPLE = 256  # a sample after this iteration, and after each doubling, is as long as the first
LONGEST_SUSPICION = 100  # iterations for which the verdicts of one code keep it awake
SUSPICION_STRIDE = 10  # iterations between two looks at them
MOST_SIZES = 32  # of one line's graphs; a line with more counts as varying
MOST_LINES = 64
MOST_TRIES = 4  # to record a form that comes only now and then


@dataclass
class _Sighting:
    """A form that has come only in iterations that were not recorded."""

    iteration: int  # the latest
    tries: int = 0


@dataclass
class _Sizes:
    """The sizes of the graphs that one line has run backward on, in nodes."""

    recorded: set[int] = field(default_factory=set)
    missed: dict[int, _Sighting] = field(default_factory=dict)
    latest: collections.deque[int] = field(default_factory=lambda: collections.deque(maxlen=FIRST))
    varies: bool = False  # as with experts, or sequences of any length

    def is_usual(self, size: int) -> bool:
        if not self.varies:
            return size in self.recorded
        return min(self.recorded) / 2 <= size <= max(self.recorded) * 2

    def note_recorded(self, size: int) -> None:
        self.missed.pop(size, None)
        self.recorded.add(size)
        self.latest.append(size)
        self.varies |= len(set(self.latest)) > 2 or len(self.recorded) > MOST_SIZES
        if self.varies:
            self.recorded = {min(self.recorded), max(self.recorded)}
            self.missed = {size: sighting for size, sighting in self.missed.items() if not self.is_usual(size)}


class AutoWindow:
    """The form of a backward is its line and the size of its graph. That is all that a sleeping iteration shows."""

    is_over = False

    def __init__(self, clock: Clock, verdicts: Callable[[], list[Finding]]) -> None:
        self.is_open = True
        self._clock = clock
        self._lines: dict[tuple[Line, ...], _Sizes] = {}
        self._verdicts = verdicts
        self._followed: collections.Counter[str] = collections.Counter()  # by code, in how many iterations
        self._next_sample = 0
        self._next_long_sample = FIRST_LONG_SAMPLE
        self._decided = 0  # the latest iteration at whose start it chose; no optimizer can put that off for long
        self._wanted = set(range(FIRST))  # the coming iterations to record, besides samples

    def note_form(self, form: events.Form) -> None:
        place = form.stack.levels  # torch's own frames differ while the mode is on
        sizes = self._lines.get(place)
        if sizes is None:
            if len(self._lines) >= MOST_LINES:
                return
            sizes = self._lines[place] = _Sizes()
        is_new = not sizes.is_usual(form.size)
        if self.is_open:
            sizes.note_recorded(form.size)
            now = self._clock.total
            if is_new:  # some faults show only over several iterations; the first ones are a row already
                self._wanted.update(range(now, now + (FIRST if now >= FIRST else 2)))
        elif is_new:
            self._note_missed(sizes, form.size)

    def _note_missed(self, sizes: _Sizes, size: int) -> None:
        """A new form may stay, so the next iteration is recorded. If it comes back later, it may have a period."""
        now = self._clock.total
        sighting = sizes.missed.get(size)
        if sighting is None:
            if len(sizes.missed) < MOST_SIZES:
                sizes.missed[size] = _Sighting(now)
                self._wanted.update((now, now + 1))
            return
        period = now - sighting.iteration
        sighting.iteration = now
        if period and sighting.tries < MOST_TRIES:
            sighting.tries += 1
            # The clock counts an iteration at its first step, so a later optimizer's backward bears the next number.
            self._wanted.update((now + period - 1, now + period))

    def follow_step(self, optimizer: events.Optimizer | None, is_done: bool) -> None:
        """Open or close between iterations. Without an optimizer, no one would count the iterations that sleep."""
        now = self._clock.total
        has_turn_to_come = now - 1 in self._clock.turns.values() and now <= self._decided + 1
        if optimizer is None or not is_done or has_turn_to_come:
            return
        self._decided = now
        was_open = self.is_open
        if now >= max(self._next_sample, self._next_long_sample):  # a leak or a stale gradient needs several in a row
            self._wanted.update(range(now, now + FIRST))
            self._next_long_sample = 2 * now
        if was_open and now not in self._wanted and self._follows_suspicion():
            self._wanted.update(range(now, now + SUSPICION_STRIDE))
        self.is_open = now in self._wanted or now >= self._next_sample
        if self.is_open and not was_open:
            self._clock.note_waking()
        if self.is_open:
            self._wanted = {iteration for iteration in self._wanted if iteration >= now} | {now}
            longest_gap = max(USUAL_GAP, now // SAMPLES_AT_MOST)
            self._next_sample = now + min(2 * (now + 1), longest_gap)

    def _follows_suspicion(self) -> bool:
        """What would overturn a verdict may come only every so many iterations, and so miss all samples."""
        codes = {verdict.code for verdict in self._verdicts() if self._followed[verdict.code] < LONGEST_SUSPICION}
        self._followed.update(dict.fromkeys(codes, SUSPICION_STRIDE))
        return bool(codes)

    def limits(self) -> list[str]:
        recorded, total = self._clock.iterations, self._clock.total
        if recorded == total:
            return []
        limits = [f'{recorded:,} of {total:,} iterations were recorded, as steps="auto" allows']
        missed = [sighting.iteration for sizes in self._lines.values() for sighting in sizes.missed.values()]
        if missed:
            limits.append(f"iteration {max(missed):,} had a form that no recorded one had; steps= can record just that")
        return limits
