"""Follows the calls that compute nothing but matter: `.grad`, `.data = ...`, freezing, grad mode, hooks and copies."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from autograd_probe import events
from autograd_probe.capture.hooks.grad_attribute import GradAttribute
from autograd_probe.capture.hooks.grad_mode import GradMode
from autograd_probe.capture.hooks.hand_updates import HandUpdates
from autograd_probe.capture.internals.tensors import hook_table
from autograd_probe.capture.state.part import Part
from autograd_probe.capture.state.provenance import next_serial
from autograd_probe.capture.state.running import RunningOp
from autograd_probe.capture.tracking.cuts import Cuts
from autograd_probe.capture.tracking.hook_lines import HookLines
from autograd_probe.source.lines import Stack, TorchPart


class Attributes(Part):
    grad: GradAttribute
    grad_mode: GradMode
    hand_updates: HandUpdates
    cuts: Cuts
    hook_lines: HookLines

    def before(self, call: RunningOp) -> RunningOp | None:
        """Note what `after` has to compare with. Return None for backward() and grad(), which `Engine` follows."""
        name = call.kind.stem
        if name == "backward" or (name == "grad" and not call.kind.access):
            return None
        if name == "data":
            call.before = self.hand_updates.before_data_assignment(call.args[0])
        elif name == "grad":
            self.grad.before(call)
        elif name == "requires_grad":
            call.before = call.args[0].requires_grad
        elif name == "set_grad_enabled":
            call.before = torch.is_grad_enabled()
        return call

    def after(self, call: RunningOp, result: Any) -> None:
        name = call.kind.stem
        subject = next(iter(call.args), None)
        if name == "set_grad_enabled":
            self.grad_mode.note_switch(call.before, bool(subject), call.stack)
            return
        self.context.special_calls += 1
        if not isinstance(subject, Tensor):
            return
        if name == "grad":
            self.grad.after(call, result)
        elif name == "data":
            self.hand_updates.after_data_assignment(call)
        elif name == "requires_grad":
            if subject.requires_grad != call.before and subject.grad_fn is None:
                self._note_flag(subject, call.stack)
                if call.stack.passes(TorchPart.DISTRIBUTED):
                    self.cuts.collectives.note_unpickled(subject, call)
        elif name == "deepcopy":
            self.cuts.rewrapped(subject, result, call.stack, "deepcopy", "copy")
        else:
            self._note_observer(subject, retains_grad=name == "retain_grad")
            self.hook_lines.note_on_tensor(call)

    def _note_flag(self, tensor: Tensor, stack: Stack) -> None:
        """A leaf's `requires_grad` has changed."""
        if not isinstance(tensor, nn.Parameter):
            if tensor.requires_grad:
                earlier = self.tensors.detached(tensor)
                leaf = self.tensors.leaf(tensor)
                leaf.cuts = earlier.cuts if earlier else ()
                leaf.created = stack
            return
        leaf = self.tensors.leaf(tensor)
        self.context.freezes += 1
        leaf.is_frozen_now = not tensor.requires_grad
        change = events.Change(stack, next_serial())
        if tensor.requires_grad:
            leaf.unfrozen = leaf.unfrozen or change
        else:
            leaf.frozen_at = stack
            leaf.first_frozen = leaf.first_frozen or change
        if leaf.record is not None:
            leaf.record.frozen = leaf.first_frozen
            leaf.record.unfrozen = leaf.unfrozen

    def _note_observer(self, tensor: Tensor, retains_grad: bool) -> None:
        """A hook or `retain_grad` will see the tensor's gradient. Only measuring needs a way to it, to mute it."""
        self.context.has_gradient_observers = True
        if tensor.grad_fn is None:
            return
        op = self.tensors.op_of(tensor.grad_fn)
        observer = tensor if retains_grad else hook_table(tensor)
        if self.context.is_measuring and observer is not None:
            op.observers += (weakref.ref(observer),)
        else:
            op.observers += (None,)
