"""Optimizers: what they own, their steps, closures and `zero_grad`."""

from __future__ import annotations

import itertools
import operator
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from autograd_probe import events
from autograd_probe.capture import internals, sites
from autograd_probe.capture.deposits import grad_of
from autograd_probe.capture.guard import Part, guarded
from autograd_probe.capture.names import parameters_of
from autograd_probe.capture.records import Leaf, next_serial
from autograd_probe.source.lines import Stack


@dataclass(eq=False)
class Known:
    optimizer: weakref.ref[Optimizer]
    built: events.Change | None = None
    record: events.Optimizer | None = None
    steps: int = 0  # begun, whether recorded or not
    keys: list[int] = field(default_factory=list)  # at the latest look: `Tensors.made`, and its tensors' ids
    leaves: list[Leaf] = field(default_factory=list)
    version: int | None = None  # of one of its parameters, when they were last cleared


@dataclass(eq=False)
class Step:
    """A step in progress."""

    optimizer: Optimizer
    stack: Stack
    nested: bool  # inside another step, and not in its closure
    depth: int | None = None  # where the mode was
    in_closure: bool = False
    announced: int = 0
    moving: list[Tensor] = field(default_factory=list)
    leaves: list[Leaf] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    fingerprints: list[object] = field(default_factory=list)


class Optimizers(Part):
    def setup(self) -> None:
        self._known: dict[int, Known] = {}
        self._by_name: dict[str, Known] = {}
        self._unnamed: list[Known] = []
        self.introduced: set[events.Optimizer] = set()  # to the present sinks

    def known(self, optimizer: Optimizer) -> Known:
        known = self._known.get(id(optimizer))
        if known is None or known.optimizer() is not optimizer:
            known = self._known[id(optimizer)] = Known(weakref.ref(optimizer))
        return known

    @guarded
    def note_built(self, optimizer: Optimizer, frame: FrameType) -> None:
        known = self.known(optimizer)
        if known.built is None and known.record is None:
            self._unnamed = [*self._unnamed[-1023:], known]
        known.built = events.Change(sites.stack_at(frame, self.thread.base), next_serial())

    def inherit(self, earlier: Optimizers) -> None:
        self._known = {
            key: Known(old.optimizer, old.built, old.record)
            for key, old in earlier._known.items()
            if old.optimizer() is not None
        }
        self._by_name = {known.record.name: known for known in self._known.values() if known.record}
        for old in earlier._known.values():
            for parameter in old.record.parameters if old.record and old.optimizer() is None else ():
                parameter.owners = [owner for owner in parameter.owners if owner is not old.record]

    def introduce_new(self) -> None:
        """Before the first backward after they were built: by then variables hold them."""
        unnamed, self._unnamed = self._unnamed, []
        for known in unnamed:
            if known.record is None and (optimizer := known.optimizer()) is not None:
                self.describe(optimizer)

    def describe(self, optimizer: Optimizer) -> tuple[events.Optimizer, list[Tensor], list[Leaf]]:
        known = self.known(optimizer)
        tensors = [tensor for group in optimizer.param_groups for tensor in group["params"]]
        keys = [self.tensors.made, *map(id, tensors)]
        if known.record in self.introduced and known.record and keys == known.keys:
            return known.record, tensors, known.leaves
        leaves = known.leaves = self.tensors.leaves_of(tensors)
        record = known.record or self._introduce(known, optimizer)
        if [leaf.record for leaf in leaves] != record.parameters:
            self._update_ownership(record, optimizer, tensors, leaves)
            record.built = known.built
            self.introduced.discard(record)
        if record not in self.introduced:
            self.introduced.add(record)
            self.recorder.emit(events.Introduced(record))
        known.keys = [self.tensors.made, *keys[1:]]
        return record, tensors, leaves

    def _introduce(self, known: Known, optimizer: Optimizer) -> events.Optimizer:
        name, spelled = self.recorder.names.of_optimizer(optimizer)
        old = self._by_name.get(name)
        if old is not None and old.record is not None and old.optimizer() is None:
            known.record = old.record
        else:
            known.record = events.Optimizer(name, "")
        known.record.type, known.record.spelled = type(optimizer).__name__, spelled
        self._by_name[name] = known
        return known.record

    def _update_ownership(
        self, record: events.Optimizer, optimizer: Optimizer, tensors: list[Tensor], leaves: list[Leaf]
    ) -> None:
        places = [
            f"{record.name}.param_groups[{number}]['params'][{index}]"
            for number, group in enumerate(optimizer.param_groups)
            for index in range(len(group["params"]))
        ]
        for parameter in record.parameters:
            parameter.owners = [owner for owner in parameter.owners if owner is not record]
        record.parameters = self.recorder.names.parameters(tensors, places)
        for parameter, leaf in zip(record.parameters, leaves, strict=True):
            parameter.is_input, parameter.successor = False, leaf.successor.record if leaf.successor else None
            if record not in parameter.owners:
                parameter.owners.append(record)

    # Steps

    @guarded
    def before_step(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        thread = self.thread
        nested = bool(thread.steps) and not thread.steps[-1].in_closure
        if not nested:
            self.recorder.tell_step(id(optimizer), False)
        step = Step(optimizer, sites.stack_at(_step_frame(), thread.base), nested)
        thread.steps += (step,)
        if (record := self.known(optimizer).record) and not (nested and thread.steps[-2].optimizer is optimizer):
            record.is_inner = nested
        if nested:
            return None
        known = self.known(optimizer)
        known.steps, known.version = known.steps + 1, None
        if not self.recorder.recording:
            return None
        step.depth = internals.remove_mode(self.recorder.mode)
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._announce(step)
            return None
        if not type(optimizer).__module__.startswith("torch."):
            self._note_hidden_use(optimizer)
        watched = self._watched(step, closure)
        return ((args[0], watched, *args[2:]), kwargs) if len(args) > 1 else (args, {**kwargs, "closure": watched})

    def _note_hidden_use(self, optimizer: Optimizer) -> None:
        """A step such as SAM's uses the gradients that it finds, and then calls the closure for new ones."""
        gradients = self.recorder.gradients
        held = [record for record in self.describe(optimizer)[0].parameters if record in gradients.holding]
        self.recorder.emit(events.Read(held, gradients.reading))

    def _watched(self, step: Step, closure: Callable[..., Any]) -> Callable[..., Any]:
        def watched(*args: Any, **kwargs: Any) -> Any:
            self._enter_closure(step)
            try:
                result = closure(*args, **kwargs)
            except BaseException as error:
                self._leave_closure(step, False)
                sites.hide_own_frames(error)
                raise
            self._leave_closure(step, True)
            return result

        internals.hide_from_compiler(watched.__code__, callees_too=False)
        return watched

    @guarded
    def _enter_closure(self, step: Step) -> None:
        self._log_writes(step)
        step.in_closure = True
        if step.depth is not None and self.recorder.recording:
            internals.insert_mode(self.recorder.mode, step.depth)

    @guarded
    def _leave_closure(self, step: Step, completed: bool) -> None:
        step.in_closure = False
        internals.remove_mode(self.recorder.mode)
        if completed and self.recorder.recording:
            self._announce(step)

    def _announce(self, step: Step, scale: float | None = None) -> None:
        """Say what the optimizer finds in `.grad`."""
        recorder = self.recorder
        record, tensors, leaves = self.describe(step.optimizer)
        recorder.backward.collect(tensors)
        grads = list(map(grad_of, tensors))
        recorder.gradients.reconcile(record.parameters, grads)
        parameters, waiting = record.parameters, []
        if any(map(operator.is_, grads, itertools.repeat(None))):
            entries = list(zip(parameters, tensors, leaves, grads, strict=True))
            waiting = [parameter for parameter, tensor, _, grad in entries if grad is None and tensor.requires_grad]
            present = [entry for entry in entries if entry[3] is not None]
            parameters, tensors, leaves = [e[0] for e in present], [e[1] for e in present], [e[2] for e in present]
        found_inf = vars(step.optimizer).get("found_inf")
        if scale is None and isinstance(found_inf, Tensor) and found_inf.item():
            scale = recorder.scaler_scale()
        skipped = scale is not None
        recorder.nonfinite.check_gradients(parameters, grads, skipped)
        serial = next_serial()
        recorder.emit(events.Step(record, step.stack, serial, parameters, waiting, skipped, scale, step.announced > 0))
        step.announced += 1
        if not skipped:
            recorder.gradients.stepped.update(parameters)
            step.fingerprints = recorder.measure.before_step(tensors)
            step.leaves, step.versions, step.moving = leaves, internals.versions_of(tensors), tensors

    def _log_writes(self, step: Step) -> None:
        record = self.known(step.optimizer).record
        if step.moving and record is not None:
            if not type(step.optimizer).__module__.startswith("torch."):  # it may have assigned to `.data`
                for leaf, tensor in zip(step.leaves, step.moving, strict=True):
                    self.tensors.move(leaf, tensor)
            after = internals.versions_of(step.moving)
            self.recorder.writes.log_step(step.leaves, step.versions, after, step.stack, record)
            self.recorder.measure.after_step(step, record)
            self.recorder.gradients.note_stepped(step.leaves, step.moving)
        step.moving = []

    @guarded
    def after_step(self, completed: bool) -> None:
        thread = self.thread
        if not thread.steps:  # the block was entered inside the step
            return
        step, thread.steps = thread.steps[-1], thread.steps[:-1]
        if step.nested:
            return
        try:
            if self.recorder.recording:
                if completed and not step.announced:
                    self._announce(step)
                self._log_writes(step)
        finally:
            if step.depth is not None and self.recorder.recording:
                internals.insert_mode(self.recorder.mode, step.depth)
        self.recorder.after_step(id(step.optimizer))

    @guarded
    def steps_of(self, optimizer: Optimizer) -> int:
        return self.known(_innermost(optimizer)).steps

    @guarded
    def after_scaler_step(self, optimizer: Optimizer, steps_before: int | None, frame: FrameType) -> None:
        """A scaler that finds an overflow simply doesn't call the optimizer."""
        known = self.known(optimizer := _innermost(optimizer))
        if known.steps == steps_before:
            known.steps += 1
            if self.recorder.recording:
                step = Step(optimizer, sites.stack_at(frame, self.thread.base), False)
                self._announce(step, self.recorder.scaler_scale())
            self.recorder.after_step(id(optimizer))

    def interrupt(self) -> None:
        for known in self._known.values():
            known.version = None

    def _notice_hidden_step(self, known: Known, frame: FrameType) -> None:
        """A compiled step runs no hooks. It shows as a new version of a parameter that no write accounts for."""
        optimizer = known.optimizer()
        watched = optimizer.param_groups[0]["params"][-1:] if optimizer is not None and optimizer.param_groups else []
        for tensor in watched:
            before, version = known.version, internals.safe_version_of(tensor)
            known.version = version
            if before is None or before == version or self.thread.steps:
                return
            leaf = self.tensors.leaf(tensor)
            writes = leaf.storage.writes if leaf.storage else None
            if writes and writes[-1].after == version:
                return
            gradients = self.recorder.gradients
            if optimizer is not None and leaf.record in gradients.holding and leaf.record not in gradients.stepped:
                self.recorder.emit(events.Limit("a step in compiled code is shown at the zero_grad() that follows it"))
                known.steps += 1
                self._announce(Step(optimizer, sites.stack_at(frame, self.thread.base), False))
                self.recorder.after_step(id(optimizer))

    # zero_grad

    @guarded
    def before_clearing(
        self, subject: Optimizer | nn.Module, frame: FrameType
    ) -> tuple[int | None, list[Tensor]] | None:
        if isinstance(subject, nn.Module):
            tensors = [tensor for _, tensor in parameters_of(subject)]
        else:
            tensors = [tensor for group in subject.param_groups for tensor in group["params"]]
        self.recorder.backward.collect(tensors)
        for known in [self.known(subject)] if isinstance(subject, Optimizer) else list(self._known.values()):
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
            by, tensors, leaves = self.describe(subject)
        gradients = recorder.gradients
        held = [leaf.record for leaf in leaves if leaf.record in gradients.holding and leaf.record]
        if gradients.any_fetched:
            gradients.release(leaf for leaf, t in zip(leaves, tensors, strict=True) if leaf.gradient and t.grad is None)
        if self.thread.steps and not self.thread.steps[-1].in_closure:
            recorder.emit(events.Read(held, gradients.reading))
        gradients.clear(held, sites.stack_at(frame, self.thread.base), by)


def _step_frame() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename != _OPTIMIZER_FILE:
        frame = frame.f_back
    return frame


def _innermost(optimizer: Optimizer) -> Optimizer:
    while isinstance(inner := vars(optimizer).get("optimizer") or vars(optimizer).get("_optimizer"), Optimizer):
        optimizer = inner
    return optimizer


_OPTIMIZER_FILE = Optimizer.profile_hook_step.__code__.co_filename
