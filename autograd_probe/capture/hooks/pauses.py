"""Keeps the ledger honest across the stretches in which nothing is recorded: outside `steps=`, and between blocks."""

from __future__ import annotations

from torch import Tensor

from autograd_probe.capture.internals.tensors import safe_version_of
from autograd_probe.capture.naming.optimizers import KnownOptimizer, Optimizers
from autograd_probe.capture.naming.trees import tensors_of
from autograd_probe.capture.state.part import Part, guarded
from autograd_probe.capture.tracking.gradients import Gradients


class Pauses(Part):
    optimizers: Optimizers
    gradients: Gradients

    def setup(self) -> None:
        self._has_paused = False

    @guarded
    def pause_within_block(self) -> None:
        self.gradients.forget(list(self.gradients.holding))
        self.gradients.reading_before_gap = self.gradients.reading
        for known in self.optimizers.all_known():
            known.version = None  # any optimizer may move it meanwhile, so a new one will be no sign of a step
        self._has_paused = True

    @guarded
    def pause_between_blocks(self) -> None:
        """A probe that has come back once will come again, and so notes the gradients that it leaves."""
        if self._has_paused:
            for known in self.optimizers.all_known():
                self.gradients.leave_until_next_block(tensors_of(known.optimizer()))
        self.gradients.forget_applied()
        self._note_versions()

    def _note_versions(self) -> None:
        for known in self.optimizers.all_known():
            has_moved(known)
        self._has_paused = True

    @guarded
    def resume(self) -> None:
        """An optimizer may have stepped between two blocks, on the gradients that the first had left."""
        holding = self.gradients.holding
        for known in self.optimizers.all_known():
            if known.record and has_moved(known):
                self.gradients.forget([parameter for parameter in known.record.parameters if parameter in holding])


def has_moved(known: KnownOptimizer) -> bool:
    """Whether the optimizer's parameters were written to since the latest call of this, and not by a seen step."""
    before = known.version
    witness = witness_of(known)
    known.version = None if witness is None else safe_version_of(witness)
    return before is not None and known.version not in (None, before)


def witness_of(known: KnownOptimizer) -> Tensor | None:
    """Return the one parameter whose version stands for all of an optimizer's."""
    optimizer = known.optimizer()
    if optimizer is None or not optimizer.param_groups:
        return None
    return next(reversed(optimizer.param_groups[0]["params"]), None)
