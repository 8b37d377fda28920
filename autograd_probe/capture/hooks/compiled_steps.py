"""Notices an optimizer's step that runs in compiled code, where it calls no hooks."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from types import FrameType

from torch import Tensor
from torch.optim import Optimizer

from autograd_probe import events
from autograd_probe.capture.hooks.pauses import has_moved, witness_of
from autograd_probe.capture.hooks.steps import Steps
from autograd_probe.capture.internals.code import original_of
from autograd_probe.capture.internals.compiled_functions import written_name
from autograd_probe.capture.internals.tensors import versions_of
from autograd_probe.capture.internals.traced_graphs import functions_traced
from autograd_probe.capture.naming import frames
from autograd_probe.capture.naming.optimizers import KnownOptimizer, Optimizers
from autograd_probe.capture.naming.trees import tensors_of
from autograd_probe.capture.state.part import Part, guarded
from autograd_probe.capture.state.running import RunningStep
from autograd_probe.capture.state.sites import stack_at
from autograd_probe.capture.state.traced_stacks import callers_of_graph
from autograd_probe.capture.tracking.gradients import Gradients
from autograd_probe.capture.tracking.writes import Writes

_COMPILED_STEP = events.Limit("a step in compiled code is shown at the zero_grad() that follows it")


class CompiledSteps(Part):
    optimizers: Optimizers
    gradients: Gradients
    steps: Steps
    writes: Writes

    @guarded
    def before_writes(self, written: list[Tensor], frame: FrameType) -> None:
        """A compiled graph is about to write to these tensors. That is a step if it was traced from one."""
        if self.thread.steps:
            return
        trained = {id(tensor) for tensor in written if tensor.requires_grad and tensor.is_leaf}
        if not trained:
            return
        rewritten = list(_rewritten_above(frame))
        running = {(each.f_code.co_filename, written_name(each.f_code.co_name)) for each in rewritten}
        running |= functions_traced(frame)
        for optimizer in self._candidates(rewritten):
            code = inspect.unwrap(type(optimizer).step).__code__
            first = next((tensor for tensor in tensors_of(optimizer) if tensor.grad is not None), None)
            # A step may be several graphs, and counts at the one that writes to its first parameter.
            if (code.co_filename, code.co_name) in running and id(first) in trained:
                self._note_step(optimizer, frame)

    def _candidates(self, rewritten: list[FrameType]) -> list[Optimizer]:
        """One that was built before the block is known only to the frames of its step."""
        values: list[object] = [known.optimizer() for known in self.optimizers.all_known()]
        values += [frames.variables_of(each).get("self") for each in rewritten]
        return list({id(value): value for value in values if isinstance(value, Optimizer)}.values())

    def _note_step(self, optimizer: Optimizer, frame: FrameType) -> None:
        known = self.optimizers.known(optimizer)
        self.steps.iterations.before_step(optimizer)
        known.steps += 1
        known.version = None
        if self.context.is_recording:
            step = RunningStep(optimizer, callers_of_graph(stack_at(frame, self.thread.module_call)))
            self.steps.updates.announce(step)
            if step.update is not None and step.update.tensors:
                self.steps.iterations.compiled_updates.append(step.update)
                after = [version + 1 for version in versions_of(step.update.tensors)]
                self.writes.log_step(step.update.leaves, step.versions, after, step.stack, step.update.event.optimizer)
        self.steps.iterations.after_step(optimizer)

    def notice(self, known: KnownOptimizer, frame: FrameType) -> None:
        """Without AOTAutograd, such a step shows only as a new version of a parameter that no write accounts for."""
        if not has_moved(known) or self.thread.steps:
            return
        optimizer = known.optimizer()
        witness = witness_of(known)
        assert optimizer is not None and witness is not None
        leaf = self.tensors.leaf(witness)
        if leaf.storage and leaf.storage.writes and leaf.storage.writes[-1].after == known.version:
            return
        if leaf.record in self.gradients.holding and leaf.record not in self.gradients.stepped:
            self.context.emit(_COMPILED_STEP)
            self.steps.note_without_hooks(optimizer, frame, is_skipped=False)


def _rewritten_above(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        if original_of(frame.f_code):
            yield frame
        frame = frame.f_back
