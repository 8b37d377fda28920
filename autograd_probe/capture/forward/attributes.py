"""The calls that compute nothing but matter: `.grad`, `.data = ...`, freezing, grad mode, hooks and copies."""

from __future__ import annotations

import weakref
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from autograd_probe import events
from autograd_probe.capture import internals, sites
from autograd_probe.capture.guard import Part, guarded
from autograd_probe.capture.records import next_serial
from autograd_probe.source.lines import Stack

if TYPE_CHECKING:
    from autograd_probe.capture.forward.operations import Call


class Attributes(Part):
    def setup(self) -> None:
        self._before_inference: dict[int, tuple[tuple[tuple[str, Stack | None], ...], Stack | None]] = {}

    def before(self, call: Call) -> Call | None:
        name = call.kind.stem
        if name == "backward" or (name == "grad" and not call.kind.access):
            return None  # seen at the engine
        if name == "data":
            call.before = self.recorder.writes.prepare_swap(call.args[0])
        elif name == "grad":
            self.recorder.gradients.before_access(call)
        elif name == "requires_grad":
            call.before = call.args[0].requires_grad
        elif name == "set_grad_enabled":
            call.before = torch.is_grad_enabled()
        return call

    def after(self, call: Call, result: Any) -> None:
        recorder, subject = self.recorder, call.args[0] if call.args else None
        name = call.kind.stem
        if name == "set_grad_enabled":
            self._note_grad_mode(call.before, bool(subject), call.stack)
        elif not isinstance(subject, Tensor):
            return
        elif name == "grad":
            recorder.gradients.after_access(call, result)
        elif name == "data" and call.kind.access == "set":
            recorder.writes.note_swap(call)
        elif name == "requires_grad":
            self._note_flag(subject, call.before, call.stack)
        elif name == "deepcopy":
            recorder.cuts.rewrapped(subject, result, call.stack, "deepcopy", "copy")
        else:
            self._note_watcher(subject, name)

    def _note_grad_mode(self, was_enabled: bool, enabled: bool, stack: Stack) -> None:
        """Keep the line that switched grad mode off, also across an `enable_grad` inside it."""
        caller = stack.caller.line.function if stack.caller and stack.line.function == "__init__" else ""
        if was_enabled and not enabled and "__exit__" not in (stack.line.function, caller):
            self.thread.grad_off = (*self.thread.grad_off[-8:], ("grad-mode", stack))
        elif enabled and not was_enabled and stack.line.function != "__enter__":
            self.thread.grad_off = self.thread.grad_off[:-1]

    @guarded
    def enter_inference(self, context: Any, frame: FrameType) -> None:
        thread = self.thread
        self._before_inference[id(context)] = thread.grad_off, thread.inference
        if context.mode:
            thread.inference = sites.stack_at(frame, thread.base)
            thread.grad_off = (("grad-mode", thread.inference),)

    def leave_inference(self, context: object) -> None:
        self.thread.grad_off, self.thread.inference = self._before_inference.pop(id(context), ((), None))

    @guarded
    def note_rewrapped(self, source: Tensor, result: Tensor, name: str, frame: FrameType) -> None:
        if internals.transform_level() is None and isinstance(result, Tensor):
            stack = sites.stack_at(frame, self.thread.base)
            kind = "copy" if stack.line.function == "__deepcopy__" else "rewrap"
            self.recorder.cuts.rewrapped(source, result, stack, "deepcopy" if kind == "copy" else name, kind)

    @guarded
    def note_attached(self, parent: nn.Module, key: str, member: nn.Module | Tensor, frame: FrameType) -> None:
        change = events.Change(sites.stack_at(frame, self.thread.base), next_serial())
        if isinstance(member, nn.Module):
            self.recorder.names.note_attached(parent, key, member, change)
        elif (
            not nn.parameter.is_lazy(member) and (old := dict(internals.own_parameters(parent)).get(key)) is not member
        ):
            leaf = self.tensors.leaf(member)
            leaf.attached = leaf.attached or change
            if old is not None and not nn.parameter.is_lazy(old):
                self.tensors.leaf(old).successor = leaf

    def _note_flag(self, tensor: Tensor, before: bool, stack: Stack) -> None:
        if tensor.requires_grad == before or tensor.grad_fn is not None:
            return
        if not isinstance(tensor, nn.Parameter):
            if tensor.requires_grad:
                trace = self.tensors.without_history(tensor)
                self.tensors.leaf(tensor).cuts = trace.cuts if trace else ()
            return
        leaf, change = self.tensors.leaf(tensor), events.Change(stack, next_serial())
        if tensor.requires_grad:
            leaf.unfrozen = leaf.unfrozen or change
        else:
            leaf.frozen_at, leaf.first_frozen = stack, leaf.first_frozen or change
        if leaf.record is not None:
            leaf.record.frozen, leaf.record.unfrozen = leaf.first_frozen, leaf.unfrozen

    def _note_watcher(self, tensor: Tensor, name: str) -> None:
        self.recorder.backward.any_watched = True
        if tensor.grad_fn is None:
            return
        op = self.tensors.op_of(tensor.grad_fn)
        watcher = tensor if name == "retain_grad" else internals.hook_table(tensor)
        op.watchers += (weakref.ref(watcher) if self.recorder.measuring and watcher is not None else None,)
