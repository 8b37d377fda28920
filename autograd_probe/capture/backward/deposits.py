"""Which `.grad`s a backward added to, read from before and after, so that no parameter needs a hook."""

from __future__ import annotations

import collections
import itertools
import operator

from torch import Tensor

from autograd_probe import events
from autograd_probe.capture import internals
from autograd_probe.capture.plans.planner import Plan
from autograd_probe.capture.records import Leaf

Arrivals = dict[events.Share, list[events.Parameter]]
grad_of = operator.attrgetter("grad")


class Deposits:
    def __init__(self, plan: Plan, variables: list[Tensor], leaves: list[Leaf], grads: list[Tensor | None]) -> None:
        self._plan, self._variables, self._leaves = plan, variables, leaves
        self._before = None if all(map(operator.is_, grads, itertools.repeat(None))) else list(map(_stamp, grads))
        self._awaited: dict[int, int] | None = None  # positions, by the tensor's id

    def of(self, tensors: list[Tensor]) -> Arrivals:
        """In the middle of the backward. None is given twice."""
        awaited = self._still_awaited()
        return self._arrived([key for key in map(id, tensors) if key in awaited], completed=False)

    def remaining(self, grads: list[Tensor | None], completed: bool) -> Arrivals:
        if self._before is None and self._awaited is None and not any(map(operator.is_, grads, itertools.repeat(None))):
            if self._plan.arrivals is None:  # the usual case: each gradient is new
                self._plan.arrivals = self._arrived(list(self._still_awaited()), completed)
            return self._plan.arrivals
        return self._arrived(list(self._still_awaited()), completed)

    def _still_awaited(self) -> dict[int, int]:
        if self._awaited is None:
            self._awaited = {id(tensor): at for at, tensor in enumerate(self._variables) if self._plan.groups[at]}
        return self._awaited

    def _arrived(self, keys: list[int], completed: bool) -> Arrivals:
        arrived: Arrivals = collections.defaultdict(list)
        awaited = self._still_awaited()
        for key in dict.fromkeys(keys):
            position = awaited[key]
            leaf, now = self._leaves[position], _stamp(self._variables[position].grad)
            has_changed = now is not None and (self._before is None or now != self._before[position])
            if leaf.record and (has_changed or (completed and leaf.twin)):  # FSDP has moved a twin's gradient on
                del awaited[key]
                for share in self._plan.groups[position]:
                    arrived[share].append(leaf.record)
        return arrived


def _stamp(grad: Tensor | None) -> tuple[int, int] | None:
    return None if grad is None else (internals.address_of(grad), internals.safe_version_of(grad))
