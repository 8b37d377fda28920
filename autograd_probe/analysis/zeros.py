"""Records which gradients have been exactly zero whenever they were checked, or since some iteration, and why."""

from __future__ import annotations

import collections
from dataclasses import dataclass

from autograd_probe import events
from autograd_probe.analysis.wording import summary
from autograd_probe.source.lines import Stack

TermKey = tuple[str, Stack | None]  # a term's name and line


@dataclass(eq=False)
class Zero:
    first: int = 0  # iteration
    iterations: int = 0  # in which it was checked
    latest: int = -1
    cause: events.ZeroCause | None = None
    traced_in: int = -1


class Zeros:
    """Each record is kept by term. The key None stands for the whole gradient, and the others need measure=True."""

    def __init__(self) -> None:
        self.zero: dict[TermKey | None, dict[events.Parameter, Zero]] = collections.defaultdict(dict)
        self.nonzero: dict[TermKey | None, set[events.Parameter]] = collections.defaultdict(set)
        self.died: dict[events.Parameter, Zero] = {}  # their whole gradient was not always zero, but is by now
        self._unread: dict[events.Parameter, None] = {}

    def on_gradients_checked(self, event: events.GradientsChecked) -> None:
        key = _key_of(event.term)
        zeros, nonzero = self.zero[key], self.nonzero[key]
        nonzero.update(event.nonzero)
        self._unread.update(dict.fromkeys(event.unread))
        for parameter in event.nonzero:
            zeros.pop(parameter, None)
            self.died.pop(parameter, None)
        for parameter in event.zero:
            if parameter not in nonzero or key is None:
                records = self.died if parameter in nonzero else zeros
                zero = records.setdefault(parameter, Zero(event.iteration))
                zero.iterations += zero.latest != event.iteration
                zero.latest = event.iteration

    def on_zeros_traced(self, event: events.ZerosTraced) -> None:
        """The latest iteration counts, since a gate that has opened since an earlier one may have hidden the cause."""
        died = {} if event.term else self.died
        for parameter, zero in {**self.zero[_key_of(event.term)], **died}.items():
            cause = event.causes.get(parameter)
            if cause is None:
                continue
            if zero.traced_in == event.iteration and zero.cause is not None:
                cause = min(zero.cause, cause, key=events.ZeroCause.rank)
            zero.cause = cause
            zero.traced_in = event.iteration

    def always_zero(self, term: TermKey) -> set[events.Parameter]:
        """Return the parameters that got only zeros from the term. A norm may underflow, so a trace must agree."""
        traced = [parameter for parameter, zero in self.zero.get(term, {}).items() if zero.cause]
        return {*self.zero[None], *traced}

    def fingerprint(self) -> object:
        """Return a value that changes when `always_zero` does."""
        records = ((term, *entry) for term, zeros in self.zero.items() for entry in zeros.items())
        return frozenset((term, parameter.name) for term, parameter, zero in records if term is None or zero.cause)

    def sentences(self) -> list[str]:
        """Return what the report's limits should say."""
        unread = [parameter for parameter in self._unread if parameter not in self.nonzero[None]]
        if not unread:
            return []
        return [f"the gradient of {summary(unread)} was not checked for zeros, since it could not be read whole"]


def _key_of(term: events.Term | None) -> TermKey | None:
    if term is None:
        return None
    return term.name, term.stack
