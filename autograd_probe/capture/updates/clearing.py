"""`zero_grad()`, of an optimizer or a module."""

from __future__ import annotations

from types import FrameType

from torch import Tensor, nn
from torch.optim import Optimizer

from autograd_probe import events
from autograd_probe.capture import internals, sites
from autograd_probe.capture.guard import Part, guarded
from autograd_probe.capture.naming.trees import tensors_of
from autograd_probe.capture.updates.optimizers import KnownOptimizer
from autograd_probe.capture.updates.steps import Step


class Clearing(Part):
    @guarded
    def before_clearing(
        self, subject: Optimizer | nn.Module, frame: FrameType
    ) -> tuple[int | None, list[Tensor]] | None:
        tensors = tensors_of(subject)
        self.recorder.backward.collect(tensors)
        optimizers = self.recorder.optimizers
        for known in [optimizers.known(subject)] if isinstance(subject, Optimizer) else optimizers.all_known():
            self._notice_hidden_step(known, frame)
        return internals.remove_mode(self.recorder.mode), tensors

    @guarded
    def after_clearing(
        self, subject: Optimizer | nn.Module, before: tuple[int | None, list[Tensor]], frame: FrameType, done: bool
    ) -> None:
        recorder, (depth, tensors) = self.recorder, before
        if depth is not None:
            internals.insert_mode(recorder.mode, depth)
        if not done:
            return
        by: events.Module | events.Optimizer | None
        if isinstance(subject, nn.Module):
            module = recorder.names.module(subject)
            by, leaves = module.record if module else None, self.tensors.leaves_of(tensors)
        else:
            by, tensors, leaves = self.recorder.optimizers.describe(subject)
        gradients = recorder.gradients
        held = [leaf.record for leaf in leaves if leaf.record in gradients.holding and leaf.record]
        if gradients.any_fetched:
            gradients.release(leaf for leaf, t in zip(leaves, tensors, strict=True) if leaf.gradient and t.grad is None)
        if self.thread.steps and not self.thread.steps[-1].in_closure:
            recorder.emit(events.Read(held, gradients.reading))
        gradients.clear(held, sites.stack_at(frame, self.thread.base), by)

    def interrupt(self) -> None:
        for known in self.recorder.optimizers.all_known():
            witness = _witness(known)
            known.version = None if witness is None else internals.safe_version_of(witness)

    @guarded
    def resume(self) -> None:
        """An optimizer may have stepped between two blocks, on what the first had left."""
        gradients = self.recorder.gradients
        for known in self.recorder.optimizers.all_known():
            if known.record and self._has_moved(known):
                gradients.forget([record for record in known.record.parameters if record in gradients.holding])

    def _has_moved(self, known: KnownOptimizer) -> bool:
        """Since the last look."""
        witness, before = _witness(known), known.version
        known.version = None if witness is None else internals.safe_version_of(witness)
        return before is not None and known.version not in (None, before)

    def _notice_hidden_step(self, known: KnownOptimizer, frame: FrameType) -> None:
        """A compiled step runs no hooks. It shows as a new version of a parameter that no write accounts for."""
        if not self._has_moved(known) or self.thread.steps:
            return
        optimizer, witness, gradients = known.optimizer(), _witness(known), self.recorder.gradients
        assert optimizer is not None and witness is not None
        leaf = self.tensors.leaf(witness)
        writes = leaf.storage.writes if leaf.storage else None
        if writes and writes[-1].after == known.version:
            return
        if leaf.record in gradients.holding and leaf.record not in gradients.stepped:
            self.recorder.emit(events.Limit("a step in compiled code is shown at the zero_grad() that follows it"))
            known.steps += 1
            self.recorder.steps.announce(Step(optimizer, sites.stack_at(frame, self.thread.base), False))
            self.recorder.after_step(id(optimizer))


def _witness(known: KnownOptimizer) -> Tensor | None:
    """The parameter whose version stands for all."""
    optimizer = known.optimizer()
    groups = optimizer.param_groups if optimizer is not None else []
    return next(reversed(groups[0]["params"]), None) if groups else None
