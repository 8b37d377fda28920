"""Follows the program's own writes to parameters and gradients, such as `w -= lr * w.grad` or `w.grad.zero_()`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from autograd_probe import events
from autograd_probe.capture.checks.foreign_updates import UNSEEN_UPDATE
from autograd_probe.capture.checks.registry import Checks
from autograd_probe.capture.internals.functions import COPYING_INTO, ZEROING, ZEROING_IF_GIVEN_ZERO
from autograd_probe.capture.state.arguments import extent_of, shape_of
from autograd_probe.capture.state.fingerprints import fingerprint
from autograd_probe.capture.state.part import Part
from autograd_probe.capture.state.provenance import Detached, Leaf, StorageRecord, merged_gradients, next_serial
from autograd_probe.capture.state.running import RunningOp
from autograd_probe.capture.tracking.arrivals import GradientArrivals
from autograd_probe.capture.tracking.gradients import Gradients, is_zero
from autograd_probe.capture.tracking.writes import Writes
from autograd_probe.source.lines import Stack, TorchPart


class BeforeAssignment(NamedTuple):
    """A tensor as it was before `tensor.data = ...`."""

    leaf: Leaf | None
    storage: StorageRecord | None = None
    extent: tuple[int, int] | None = None
    fingerprint: object = None
    gradient_of: tuple[Leaf, ...] = ()


class HandUpdates(Part):
    writes: Writes
    gradients: Gradients
    checks: Checks
    arrivals: GradientArrivals

    def setup(self) -> None:
        self._follows_trained: set[events.Parameter] = set()  # overwritten from an owned parameter, as an average is

    # In-place operations

    def note_writes(self, call: RunningOp, written: list[Tensor], serial: int) -> None:
        lists = [argument for argument in call.args if isinstance(argument, (list, tuple))]
        is_elementwise = call.kind.is_foreach and all(len(each) == len(written) for each in lists)
        for position, target in enumerate(written):
            storage = self.tensors.known_storage(target)
            if storage is None or not (storage.leaves or storage.gradients):
                continue
            operands = [each[position] for each in lists] if is_elementwise else call.inputs
            tensors = [operand for operand in operands if isinstance(operand, Tensor)]
            value = self._value_of([tensor for tensor in tensors if self.tensors.known_storage(tensor) is not storage])
            if storage.gradients:
                self._write_gradients(call, self.gradients.owners_of(target, storage), value)
            else:
                for leaf in self._leaves_under(target, storage):
                    if leaf.is_unsharded:  # FSDP fills that for each use
                        continue
                    leaf.is_loaded |= len(tensors) > 1
                    mixes_in = len(tensors) > 1 and call.kind.torch_name not in COPYING_INTO
                    own_value = value
                    if mixes_in and self.context.backwards:
                        own_value = self._value_in_hook(leaf, value, call.stack)
                    self._write_parameter(leaf, target, own_value, call.stack, serial)

    def _value_of(self, operands: list[Tensor]) -> Detached:
        """Return the provenance of what is written, and note that the gradients among the operands were used."""
        value = Detached()
        for operand in operands:
            source = self.gradients.use(operand)
            if source is None:
                continue
            value.leaf_mask |= source.leaf_mask | source.frozen_mask
            value.is_zero = is_zero(source) and len(operands) == 1
            if source.gradients:
                value.gradients = merged_gradients(value.gradients, source.gradients)
        return value

    def _value_in_hook(self, leaf: Leaf, value: Detached, stack: Stack) -> Detached:
        """A hook may update a weight from the gradient that it is given, which is in no `.grad` yet."""
        parameter = leaf.record
        if parameter is None or parameter.owners or parameter.is_input or value.gradients:
            return value
        if not stack.passes(TorchPart.DISTRIBUTED) and self.arrivals.hand_to_hook(leaf):  # DDP's get whole buckets
            return self.gradients.use_of(leaf)
        self.context.emit(events.SteppedElsewhere([parameter], UNSEEN_UPDATE))
        return value

    def _leaves_under(self, target: Tensor, storage: StorageRecord) -> Iterable[Leaf]:
        """Of many parameters that share a storage, an alias is taken to cover all only if it is the flat buffer."""
        own = self.tensors.known_leaf(target)
        if own is not None:
            return [own]
        if len(storage.leaves) < 4 or target.dim() == 1:
            return storage.leaves
        return ()

    def _write_gradients(self, call: RunningOp, owners: list[tuple[Leaf, bool]], value: Detached) -> None:
        name = call.kind.torch_name
        last_argument = call.args[-1]
        is_given_zero = isinstance(last_argument, (int, float)) and last_argument == 0
        zeroes = name in ZEROING or (is_given_zero and (name in ZEROING_IF_GIVEN_ZERO or call.assigns_all()))
        copies = name in COPYING_INTO or call.assigns_all()
        for leaf, is_whole in owners:
            self.gradients.was_touched = True
            if leaf.record is None:
                continue
            if is_whole and zeroes:
                self.gradients.clear([leaf.record], call.stack)
            elif is_whole and copies:
                self.gradients.assign(leaf, value, call.stack)
            elif value.gradients:
                # A flat gradient is filled piece by piece, so the first copy after its step starts it anew.
                starts_anew = copies and leaf.record in self.gradients.used_up
                self.gradients.assign(leaf, value, call.stack, adds=not starts_anew)

    def _write_parameter(self, leaf: Leaf, tensor: Tensor, value: Detached, stack: Stack, serial: int) -> None:
        """A write of a value that was computed from gradients is an update. `tensor` holds the result."""
        if leaf.record is None:
            return
        if value.gradients:
            update = events.HandUpdate(leaf.record, self.gradients.ingredients(value.gradients, leaf), stack, serial)
            self.context.emit(update)
            self.checks.after_hand_update(update, tensor)
            self.context.has_open_hand_updates = True
        elif leaf.record not in self._follows_trained or leaf.record in self.gradients.ever_copied:
            sources = self.tensors.parameters_in(value.leaf_mask & ~leaf.leaf_mask)
            if any(parameter.owners for parameter in sources):
                self._note_follower(leaf.record)
            self.context.emit(events.Overwritten(leaf.record, sources))

    def _note_follower(self, parameter: events.Parameter) -> None:
        """The sinks need to hear of an average only once, but of each step that comes back from a master copy."""
        self._follows_trained.add(parameter)
        if not parameter.owners and parameter in self.gradients.ever_copied and parameter in self.gradients.holding:
            self.gradients.note_step([parameter])

    # `tensor.data = value`

    def before_data_assignment(self, tensor: Tensor) -> BeforeAssignment:
        leaf = self.tensors.known_leaf(tensor)
        storage = self.tensors.known_storage(tensor)
        if storage is None:
            return BeforeAssignment(leaf)
        contents = fingerprint(storage, tensor) if self.writes.may_be_saved(storage) else None
        gradient_of = tuple(owner for owner, _ in self.gradients.owners_of(tensor, storage))
        return BeforeAssignment(leaf, storage, extent_of(tensor), contents, gradient_of)

    def after_data_assignment(self, call: RunningOp) -> None:
        tensor, assigned = call.args
        before: BeforeAssignment = call.before
        if self.tensors.known_storage(assigned) is not before.storage:
            value = self._value_of([assigned])
            for owner in before.gradient_of:
                self.gradients.assign(owner, value, call.stack)
                self.gradients.locate(owner, tensor)
            if before.leaf is not None:
                before.leaf.is_loaded |= not call.stack.passes(TorchPart.NN)  # `to()` only moves or casts it
                self._write_parameter(before.leaf, assigned, value, call.stack, next_serial())
        if before.leaf is not None:
            self.tensors.move(before.leaf, tensor)
            if before.leaf.record is not None:
                before.leaf.record.shape = shape_of(tensor)
        storage = self.tensors.storage(tensor)
        if storage is not None and (storage is not before.storage or extent_of(tensor) != before.extent):
            self.writes.log_data_assignment(tensor, before.storage, before.fingerprint, call.stack)
