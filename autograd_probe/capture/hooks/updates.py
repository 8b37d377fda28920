"""Tells the sinks and the checks what an optimizer finds in `.grad`, and logs what it then writes."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer

from autograd_probe import events
from autograd_probe.capture.checks.registry import Checks
from autograd_probe.capture.internals.code import is_torchs
from autograd_probe.capture.internals.scalers import found_inf_of, scale_of
from autograd_probe.capture.internals.tensors import grad_of, versions_of
from autograd_probe.capture.naming.optimizers import Optimizers
from autograd_probe.capture.state.deposits import has_none
from autograd_probe.capture.state.part import Part, without_gc
from autograd_probe.capture.state.provenance import Leaf, next_serial
from autograd_probe.capture.state.running import RunningStep, Update
from autograd_probe.capture.tracking.arrivals import GradientArrivals
from autograd_probe.capture.tracking.gradients import Gradients
from autograd_probe.capture.tracking.writes import Writes

_requires_grad = operator.attrgetter("requires_grad")


class Updates(Part):
    optimizers: Optimizers
    gradients: Gradients
    arrivals: GradientArrivals
    writes: Writes
    checks: Checks

    @without_gc
    def announce(self, step: RunningStep, is_skipped: bool = False) -> None:
        """The optimizer has its gradients: when its step begins, or after each evaluation of its closure."""
        record, tensors, leaves = self.optimizers.describe(step.optimizer)
        self.arrivals.collect(tensors)
        found = list(map(grad_of, tensors))
        empty: list[Leaf] = []
        if self.tensors.flats:
            found, empty = self.arrivals.flat_shards.reconcile(tensors, leaves)
        else:
            self.gradients.reconcile(record.parameters, found)
        event = events.Step(record, step.stack, next_serial(), record.parameters, again=step.is_announced)
        if has_none(found):
            has_grad = [grad is not None for grad in found]
            entries = zip(record.parameters, tensors, has_grad, strict=True)
            event.waiting = [parameter for parameter, tensor, has in entries if tensor.requires_grad and not has]
            event.parameters = list(itertools.compress(record.parameters, has_grad))
            tensors = list(itertools.compress(tensors, has_grad))
            leaves = list(itertools.compress(leaves, has_grad))
        if self.tensors.flats:
            self.arrivals.flat_shards.complete(event, empty)
        if not all(map(_requires_grad, tensors)):
            event.idle_frozen = self._idle_frozen(event.parameters, tensors)
        self._note_scaler(event, found_inf_of(step.optimizer), is_skipped)
        self.context.emit(event)
        is_sampled = self.checks.sampling.is_due_for(record)  # only now have the sinks counted the step
        grads = [grad for grad in found if grad is not None]
        update = Update(step.optimizer, event, tensors, leaves, grads, is_sampled)
        self.checks.before_step(update)
        step.is_announced = True
        if not event.skipped:
            self.gradients.note_step(event.parameters)
            if event.elsewhere:
                self.arrivals.flat_shards.after_step(event, empty)
            step.versions = versions_of(tensors)  # first, since an interrupt may come between the two
            step.update = update._replace(grads=[])  # a step that frees its gradients gets their memory back
            step.saved_gradients = self.writes.saved_gradients(update.grads)

    def _idle_frozen(self, parameters: Sequence[events.Parameter], tensors: list[Tensor]) -> list[events.Parameter]:
        frozen = [parameter for parameter, tensor in zip(parameters, tensors, strict=True) if not tensor.requires_grad]
        return [parameter for parameter in frozen if parameter in self.gradients.used_up]

    def _note_scaler(self, event: events.Step, found_inf: Tensor | None, is_skipped: bool) -> None:
        """Fill in whether the step is skipped, and at which scale. The ledger has to know that at once."""
        if found_inf is None and not is_skipped:
            return
        overflow, scale = self.gradients.readout.magnitudes_now([found_inf, scale_of(self.thread.scaler)])
        if is_skipped or overflow > 0:
            event.skipped = True
            event.scale = scale if self.thread.scaler else math.inf

    def may_be_wrapper(self, optimizer: Optimizer) -> bool:
        """An optimizer of master weights may copy the model's gradients only inside its step, and has none to use."""
        if is_torchs(type(optimizer)):
            return False
        record, tensors, _ = self.optimizers.describe(optimizer)
        for parameter, tensor in zip(record.parameters, tensors, strict=True):
            is_spent_copy = parameter.module is None and parameter in self.gradients.used_up
            if tensor.grad is not None and not is_spent_copy:
                return False
        return any(not parameter.owners and not parameter.is_input for parameter in self.gradients.holding)

    def note_use_before_closure(self, optimizer: Optimizer) -> None:
        """A step such as SAM's uses the gradients that it finds, and then calls the closure for new ones."""
        if not is_torchs(type(optimizer)):
            parameters = self.optimizers.describe(optimizer).record.parameters
            held = [parameter for parameter in parameters if parameter in self.gradients.holding]
            self.context.emit(events.Read(held, self.gradients.reading))

    def conclude(self, step: RunningStep, is_completed: bool = True) -> None:
        """The optimizer has applied what was announced: when its step ends, or before it calls its closure again."""
        update = step.update
        step.update = None
        if update is None or not update.tensors:
            return
        if not is_torchs(type(step.optimizer)):  # it may have assigned to `.data`
            for leaf, tensor in zip(update.leaves, update.tensors, strict=True):
                self.tensors.move(leaf, tensor)
        versions = versions_of(update.tensors)
        self.writes.log_step(update.leaves, step.versions, versions, step.stack, update.event.optimizer)
        if step.saved_gradients:
            self.writes.log_changed(step.saved_gradients, step.stack, "step")
            step.saved_gradients = []
        if is_completed:  # one that raised has no values worth a look, and may have left no memory for it
            self.checks.after_step(update)
