"""Decides where one norm differs between two runs by more than chance would make it.

Norms drift during training, so only the same iteration of both runs is compared. Even there, a healthy norm can
differ tenfold with the seed or the run's length: in one batch, near convergence, and during a warm-up.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

_FACTOR = 10
_LASTING = 3  # samples in a row, since one batch can be an outlier

Samples = dict[int, float]  # one run's norm, by iteration


class Change(NamedTuple):
    words: str  # empty if the norm is as it was
    iteration: int
    was: float
    now: float

    @property
    def factor(self) -> float:
        small, large = sorted((self.was, self.now))
        return large / small if 0 < small <= large else math.inf


def lasting_changes(old: Samples, new: Samples) -> Iterator[Change]:
    """Yield the start of each stretch with one change. A run that ends in NaN counts, however late."""
    series = [Change(_words(old, new, at), at, old[at], new[at]) for at in old if at in new]
    for words, alike in itertools.groupby(series, lambda change: change.words):
        stretch = list(alike)
        ends_spoiled = stretch[-1] is series[-1] and not math.isfinite(stretch[-1].was + stretch[-1].now)
        if words and (ends_spoiled or len(stretch) >= min(_LASTING, len(series))):
            yield stretch[0]


def _words(old: Samples, new: Samples, iteration: int) -> str:
    was_finite, is_finite = math.isfinite(old[iteration]), math.isfinite(new[iteration])
    if was_finite and not is_finite:
        return "became NaN or infinite"
    if is_finite and not was_finite:
        return "became finite"
    if _dwarfs(new, old, iteration):
        return "grew"
    if _dwarfs(old, new, iteration):
        return "shrank"
    return ""


def _dwarfs(large: Samples, small: Samples, iteration: int) -> bool:
    if not large[iteration] > _FACTOR * small[iteration]:
        return False
    # Once both runs converge, one is always some way ahead on its way to zero.
    is_converging = _FACTOR * large[iteration] < _peak(large, range(iteration))
    # A longer run has a slower warm-up, and gets to the same size later.
    catches_up = _FACTOR * _peak(small, range(iteration, max(small) + 1)) >= large[iteration]
    return not is_converging and not catches_up


def _peak(samples: Samples, iterations: range) -> float:
    return max((norm for at, norm in samples.items() if at in iterations and math.isfinite(norm)), default=0.0)
