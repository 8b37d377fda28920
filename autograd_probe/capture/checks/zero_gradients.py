"""Looks for parameters whose gradient is exactly zero, and has a few backwards traced to find where it became so.

A parameter is read until it has once had a gradient that is not zero, so a healthy model is read a single time.
If the history's samples later find zeros twice in a row, it is read again.
"""

from __future__ import annotations

import collections
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from autograd_probe import events
from autograd_probe.capture.checks.check import SampledCheck
from autograd_probe.capture.checks.history import History
from autograd_probe.capture.checks.zero_origins import Trace, causes_of_zeros
from autograd_probe.capture.checks.zero_traces import ZeroTraces
from autograd_probe.capture.internals.derivatives import REENTRANT_CHECKPOINT
from autograd_probe.capture.internals.devices import is_capturing
from autograd_probe.capture.internals.tensors import is_partial, unnoticed
from autograd_probe.capture.state.numbers import numbers_of_each
from autograd_probe.capture.state.provenance import Leaf
from autograd_probe.capture.state.readout import Magnitude, Readout
from autograd_probe.capture.state.running import RunningBackward, Update
from autograd_probe.capture.state.sampling import LONGEST_SUSPICION, Sampling
from autograd_probe.source.lines import Stack

TRACED_AFTER = (1, 2, 4, 16, 64)  # so many iterations with zeros; a trace costs about as much as the backward
MOST_RELAPSES = 3  # of one parameter, so that an expert that is often idle is not traced for ever
_cleared_by = operator.attrgetter("cleared_by")

TermKey = tuple[str, Stack | None]


@dataclass(eq=False)
class _Suspect:
    iterations: int = 0  # in which its gradient was zero
    latest: int = -1  # the last of them
    traced: set[Stack] = field(default_factory=set)  # the backwards that have been traced for it in that one
    is_traced_in: int = -1


class ZeroGradients(SampledCheck):
    readout: Readout
    sampling: Sampling
    traces: ZeroTraces
    history: History

    def setup(self) -> None:
        self._cleared = object()  # a leaf bears this once it has had a gradient that is not zero
        self._suspects: dict[events.Parameter, _Suspect] = {}
        self._followed: set[events.Parameter] = set()  # the suspects that are still read in every iteration
        self._asked: set[Leaf] = set()  # in this iteration
        self._cleared_for: dict[TermKey, set[events.Parameter]] = {}  # with measure=True, the same for each term
        self._zero_terms: dict[events.Term, list[events.Parameter]] = {}  # in the backward that is running
        self._zero_in_sample: set[Leaf] = set()  # in the latest that had them
        self._relapses: collections.Counter[events.Parameter] = collections.Counter()
        self.history.followers.append(self._notice_relapses)

    def inherit(self, earlier: ZeroGradients) -> None:
        if earlier.sampling.iteration <= 1:  # the program enters a new probe for each step
            self._cleared = earlier._cleared

    def is_busy(self) -> bool:
        return bool(self._followed)

    # Reading the gradients

    def after_backward(self, backward: RunningBackward) -> None:
        is_wanted = self.sampling.is_due or self._followed
        if is_wanted and backward.grads and not backward.has_failed and self._has_open(backward.leaves):
            self._ask(backward.leaves, backward.grads, self.sampling.is_due)
        trace = self.traces.finish(backward)
        if trace is not None:
            bits = {term: 1 << backward.plan.finest.index(term) for term in self._zero_terms}
            self.readout.later(self._explain, trace, self._zero_terms, bits, self.sampling.iteration)
        if backward.outer is None:
            self._zero_terms = {}

    def before_step(self, update: Update) -> None:
        """Some gradients get into `.grad` only after the backward, or leave it before that ends."""
        is_due = update.is_sampled
        if (is_due or self._followed) and not update.event.skipped and self._has_open(update.leaves):
            pairs = zip(update.leaves, update.grads, strict=True)
            self._ask(update.leaves, [None if leaf in self._asked else grad for leaf, grad in pairs], is_due)

    def _has_open(self, leaves: list[Leaf]) -> bool:
        return list(map(_cleared_by, leaves)).count(self._cleared) < len(leaves)

    def end_iteration(self) -> None:
        self._asked.clear()

    def _ask(self, leaves: list[Leaf], grads: Sequence[Tensor | None], is_due: bool) -> None:
        if is_capturing():
            return
        wanted: list[tuple[Leaf, events.Parameter, Tensor]] = []
        for leaf, grad in zip(leaves, grads, strict=True):
            parameter = leaf.record
            if grad is None or parameter is None or parameter.is_input or leaf.cleared_by is self._cleared:
                continue
            if is_due or parameter in self._followed:
                wanted.append((leaf, parameter, grad))
        asked: list[tuple[Leaf, events.Parameter, bool]] = []
        read: list[Tensor | None] = []
        unread = []
        with unnoticed():
            found = numbers_of_each([grad for _, _, grad in wanted])
            for (leaf, parameter, grad), numbers in zip(wanted, found, strict=True):
                if numbers is not None:
                    self._asked.add(leaf)
                    asked.append((leaf, parameter, leaf.is_flat_shard or is_partial(grad)))
                    read.append(numbers)
                elif grad.numel() and not grad.is_sparse:  # a sparse one may just have no entries
                    unread.append(parameter)
        if asked or unread:
            self.readout.later(self._judge, asked, self.readout.magnitudes(read), unread, self.sampling.iteration)

    def _judge(
        self,
        asked: list[tuple[Leaf, events.Parameter, bool]],
        answers: list[Magnitude],
        unread: list[events.Parameter],
        iteration: int,
    ) -> None:
        zero, nonzero = [], []
        for (leaf, parameter, is_shard), largest in zip(asked, answers, strict=True):
            # A scaler's overflow shows nothing.
            if leaf.cleared_by is self._cleared or not math.isfinite(largest.value):
                continue
            if largest.value:
                nonzero.append(parameter)
                leaf.cleared_by = self._cleared
                self._suspects.pop(parameter, None)
                self._followed.discard(parameter)
            elif is_shard:
                unread.append(parameter)
            else:
                zero.append(parameter)
                self._suspect(parameter, iteration)
        self.context.emit(events.GradientsChecked(iteration, zero, nonzero, unread))

    def _suspect(self, parameter: events.Parameter, iteration: int) -> None:
        suspect = self._suspects.setdefault(parameter, _Suspect())
        if suspect.latest != iteration:
            suspect.latest = iteration
            suspect.iterations += 1
        if suspect.iterations < LONGEST_SUSPICION:
            self._followed.add(parameter)
        else:
            self._followed.discard(parameter)

    def _notice_relapses(self, leaves: list[Leaf], norms: list[float | None]) -> None:
        if 0 not in norms and not self._zero_in_sample:
            return
        zero = {leaf for leaf, norm in zip(leaves, norms, strict=True) if norm == 0}
        for leaf in zero & self._zero_in_sample:
            if leaf.record and leaf.cleared_by is self._cleared and self._relapses[leaf.record] < MOST_RELAPSES:
                self._relapses[leaf.record] += 1
                leaf.cleared_by = None
                self._suspects[leaf.record] = _Suspect()
                self._followed.add(leaf.record)
        self._zero_in_sample = self._zero_in_sample.difference(leaves) | zero

    # Finding the cause

    def before_backward(self, backward: RunningBackward) -> None:
        if backward.measured is not None:
            self._zero_terms = self._judge_terms(backward, backward.measured)
        if is_capturing():
            return
        if (
            self.traces.is_inside_one(backward)
            or self._takes_turn_to_trace(backward)
            or (self._zero_terms and backward.outer is None)
        ):
            self.traces.start(backward)

    def _takes_turn_to_trace(self, backward: RunningBackward) -> bool:
        """Of the backwards that one line starts in an iteration, only the first to reach a suspect is traced."""
        iteration = self.sampling.iteration
        waiting = {}
        for parameter in self._followed:
            suspect = self._suspects[parameter]
            if suspect.is_traced_in != iteration and suspect.latest < iteration and suspect.iterations in TRACED_AFTER:
                suspect.is_traced_in = iteration
                suspect.traced = set()
            if suspect.is_traced_in == iteration and backward.stack not in suspect.traced:
                waiting[parameter] = suspect
        if not waiting:
            return False
        reached = [waiting[leaf.record] for leaf in backward.leaves if leaf.record in waiting]
        if REENTRANT_CHECKPOINT in map(backward.graph.name_of, backward.plan.executed):  # it hides what it reaches
            reached = list(waiting.values())
        for suspect in reached:
            suspect.traced.add(backward.stack)
        return bool(reached)

    def _judge_terms(
        self, backward: RunningBackward, measured: events.Measured
    ) -> dict[events.Term, list[events.Parameter]]:
        """Return the parameters to which each term has so far given only zeros, if it is time to look for the cause."""
        zero_terms = {}
        for term in backward.plan.finest:
            cleared = self._cleared_for.setdefault((term.name, term.stack), set())
            norms = {
                parameter: norm for parameter, norm in measured.norms.get(term, {}).items() if parameter not in cleared
            }
            nonzero = [parameter for parameter, norm in norms.items() if 0 < norm < math.inf]
            zero = [parameter for parameter, norm in norms.items() if norm == 0 and not parameter.is_input]
            cleared.update(nonzero)
            if zero or nonzero:
                self.context.emit(events.GradientsChecked(self.sampling.iteration, zero, nonzero, term=term))
            if zero and self.sampling.is_due and not term.zero:
                zero_terms[term] = zero
        return zero_terms

    def _explain(
        self,
        trace: Trace,
        zero_terms: dict[events.Term, list[events.Parameter]],
        bits: dict[events.Term, int],
        iteration: int,
    ) -> None:
        if self._suspects:
            self.context.emit(events.ZerosTraced(iteration, causes_of_zeros(trace)))
        for term in zero_terms:
            self.context.emit(events.ZerosTraced(iteration, causes_of_zeros(trace, bits[term]), term))
