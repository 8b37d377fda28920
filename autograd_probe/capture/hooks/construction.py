"""Follows the building of models, which no mode sees: `nn.Parameter(tensor)`, and attaching members to a module."""

from __future__ import annotations

from types import FrameType

from torch import Tensor, nn

from autograd_probe import events
from autograd_probe.capture.internals.compilers import transform_level
from autograd_probe.capture.internals.modules import is_constructor, own_parameters
from autograd_probe.capture.naming.names import Names
from autograd_probe.capture.state.part import Part, guarded
from autograd_probe.capture.state.provenance import next_serial
from autograd_probe.capture.state.sites import stack_at
from autograd_probe.capture.tracking.cuts import Cuts
from autograd_probe.source.lines import TorchPart


class Construction(Part):
    names: Names
    cuts: Cuts

    @guarded
    def note_rewrapped(self, source: Tensor, result: object, class_name: str, frame: FrameType) -> None:
        """`nn.Parameter(source)` or `Variable(source)` has given `result`."""
        if transform_level() is not None or not isinstance(result, Tensor):
            return
        stack = stack_at(frame, self.thread.module_call)
        if result.requires_grad:
            self.tensors.leaf(result).created = stack
        if stack.passes(TorchPart.SHARDING):
            shard = self.tensors.leaf(result)
            shard.attached = events.Change(stack, next_serial())  # it goes into its module without telling any hook
            shard.is_parameter = isinstance(result, nn.Parameter)  # a DTensor is marked as one after it became a leaf
        if stack.line.function == "__deepcopy__":
            self.cuts.rewrapped(source, result, stack, "deepcopy", "copy")
        else:
            self.cuts.rewrapped(source, result, stack, class_name)

    @guarded
    def note_attached(self, parent: nn.Module, key: str, member: nn.Module | Tensor, frame: FrameType) -> None:
        """A module or a parameter is about to become `parent.key`."""
        change = events.Change(stack_at(frame, self.thread.module_call), next_serial())
        if isinstance(member, nn.Module):
            self.names.note_attached(parent, key, member, change)
            return
        old = dict(own_parameters(parent)).get(key)
        if old is member or nn.parameter.is_lazy(member):
            return
        leaf = self.tensors.leaf(member)
        if leaf.attached is None and old is None and self.thread.module_record is not None:
            leaf.built_in = self.thread.module_record if is_constructor(change.stack) else None
        leaf.attached = leaf.attached or change
        if old is not None and not nn.parameter.is_lazy(old):
            self.tensors.leaf(old).successor = leaf
