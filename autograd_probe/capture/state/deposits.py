"""Finds the `.grad`s that a backward added to by looking before and after it, so that no parameter needs a hook."""

from __future__ import annotations

import collections
import itertools
import operator
from collections.abc import Container

from torch import Tensor

from autograd_probe import events
from autograd_probe.capture.internals.tensors import address_of, safe_version_of
from autograd_probe.capture.state.plan import Arrivals, Plan
from autograd_probe.capture.state.provenance import Leaf

Stamp = tuple[int, int] | None  # changes whenever a `.grad` is replaced or added to


class Deposits:
    """The deposits of one backward. Each is handed out once, however often it is asked for."""

    def __init__(self, plan: Plan, variables: list[Tensor], leaves: list[Leaf], grads: list[Tensor | None]) -> None:
        self._plan = plan
        self._variables = variables
        self._leaves = leaves
        self._before: list[Stamp] | None = None  # stays None if there was no `.grad` at all
        if not all(map(operator.is_, grads, itertools.repeat(None))):
            self._before = list(map(stamp_of, grads))
        self._awaited: dict[int, int] | None = None  # the positions of the variables still to come, by their ids

    def so_far(self, tensors: list[Tensor]) -> Arrivals:
        """Return what has arrived for these tensors, in the middle of the backward."""
        awaited = self._still_awaited()
        return self._arrived([key for key in map(id, tensors) if key in awaited], is_completed=False)

    def early(self, position: int) -> Arrivals:
        """Return what is about to arrive for the variable at that position."""
        record = self._leaves[position].record
        if self._still_awaited().pop(id(self._variables[position]), None) is None or record is None:
            return {}
        return {share: [record] for share in self._plan.groups[position]}

    def handed_on(self, parameters: Container[events.Parameter | None]) -> Arrivals:
        """Return what FSDP has moved to these parameters' shards, in the middle of the backward."""
        leaves = self._leaves
        awaited = self._still_awaited().items()
        keys = [key for key, at in awaited if leaves[at].is_unsharded and leaves[at].record in parameters]
        return self._arrived(keys, is_completed=True)

    def remaining(self, grads: list[Tensor | None], is_completed: bool) -> Arrivals:
        """Return all the rest, once the backward has ended."""
        is_usual = self._before is None and self._awaited is None and not has_none(grads)
        if not is_usual:
            return self._arrived(list(self._still_awaited()), is_completed)
        if self._plan.arrivals is None:  # each gradient is new, so the answer is the same each time
            self._plan.arrivals = self._arrived(list(self._still_awaited()), is_completed)
        return self._plan.arrivals

    def _still_awaited(self) -> dict[int, int]:
        if self._awaited is None:
            groups = self._plan.groups
            self._awaited = {id(tensor): at for at, tensor in enumerate(self._variables) if groups[at]}
        return self._awaited

    def _arrived(self, keys: list[int], is_completed: bool) -> Arrivals:
        arrived: Arrivals = collections.defaultdict(list)
        awaited = self._still_awaited()
        for key in dict.fromkeys(keys):
            position = awaited[key]
            leaf = self._leaves[position]
            now = stamp_of(self._variables[position].grad)
            has_changed = now is not None and (self._before is None or now != self._before[position])
            was_moved_on = is_completed and leaf.is_unsharded  # FSDP hands the gradient on to the shard
            if leaf.record and (has_changed or was_moved_on):
                del awaited[key]
                for share in self._plan.groups[position]:
                    arrived[share].append(leaf.record)
        return arrived


def has_none(grads: list[Tensor | None]) -> bool:
    """`None in grads` would compare each tensor with None."""
    return any(map(operator.is_, grads, itertools.repeat(None)))


def stamp_of(grad: Tensor | None) -> Stamp:
    if grad is None:
        return None
    return address_of(grad), safe_version_of(grad)
