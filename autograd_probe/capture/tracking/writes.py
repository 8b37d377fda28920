"""Logs in-place writes on the record of each live storage, with the range of versions that each line took it through.

A write is "tracked" if torch's version counter saw it. One through `.data`, or by a fused optimizer, is not.
"""

from __future__ import annotations

import re
import threading
from collections.abc import Iterable

import torch
from torch import Tensor

from autograd_probe import events
from autograd_probe.capture.internals.functions import RESHAPING_INPLACE, Role
from autograd_probe.capture.internals.tensors import address_of, base_of, safe_version_of
from autograd_probe.capture.state.arguments import extent_of
from autograd_probe.capture.state.fingerprints import difference, fingerprint
from autograd_probe.capture.state.op import SavedTensor
from autograd_probe.capture.state.part import Part, without_gc
from autograd_probe.capture.state.provenance import Detached, Leaf, StorageRecord, Write, next_serial
from autograd_probe.capture.state.readout import Magnitude, Readout
from autograd_probe.capture.state.running import RunningOp, Versions
from autograd_probe.capture.state.tensors import MOST_ALIASES
from autograd_probe.source.lines import Stack

MOST_WRITES = 32  # for each storage
LARGEST_FINGERPRINT = 16 * 2**20  # for a write to a part of a storage
_LARGE_WRITE = events.Limit(
    f"a write through .data to a part of more than {LARGEST_FINGERPRINT >> 20} MiB was not checked; deep=True checks it"
)
_MANY_ALIASES = events.Limit(f"writes through .data were checked only for a tensor's latest {MOST_ALIASES} aliases")


class Writes(Part):
    def prepare(self, call: RunningOp, target: Tensor, storage: StorageRecord) -> None:
        """Take a fingerprint before an untracked write. It may be undone later, which only the contents can show."""
        is_write = call.kind.is_inplace or call.kind.role is Role.ASSIGN
        if not is_write or not self.may_be_saved(storage):
            return
        if _has_own_version(target, storage):
            size = target.untyped_storage().nbytes()
            if size <= LARGEST_FINGERPRINT or extent_of(target) == (0, size):
                call.before = fingerprint(storage)
            else:
                self.context.emit(_LARGE_WRITE)
        elif _may_be_lost_alias(target, storage):
            self.context.emit(_MANY_ALIASES)

    def may_be_saved(self, storage: StorageRecord) -> bool:
        """Whether a graph that no backward has freed may hold a tensor of this storage."""
        if storage.leaves:
            return any(leaf.awaits_backward for leaf in storage.leaves)
        return not storage.gradients and self.context.latest_operation > self.context.latest_freeing_backward

    def note(self, call: RunningOp, earlier: list[int], versions: list[int], serial: int) -> list[Tensor]:
        """Log the inputs whose version moved, and return them, with its base in place of a view that has a history."""
        written: list[Tensor] = []
        logged: set[int] = set()
        takes_lists = len(call.inputs) >= 8  # these may well hold several parts of one flat buffer
        for tensor, before, after in zip(call.inputs, earlier, versions, strict=True):
            if before == after:
                continue
            storage = self.tensors.storage_of_values(tensor)
            if storage is not None:
                if id(storage) in logged and not takes_lists:
                    continue  # another argument that is a view of the target moves with it
                logged.add(id(storage))
                write = self.new(call.stack, call.kind.name, serial, before, after)
                self._log_operation(write, call, tensor, storage)
            base = base_of(tensor)
            if base is not None and base.grad_fn is not None and torch.is_grad_enabled():
                written.append(base)
            else:
                written.append(tensor)
        return written

    def _log_operation(self, write: Write, call: RunningOp, target: Tensor, storage: StorageRecord) -> None:
        write.through_view = base_of(target) is not None
        write.fingerprint = call.before
        write.has_plain_form = call.kind.has_plain_form
        write.tracked = not _has_own_version(target, storage)
        if call.kind.role is not Role.ASSIGN or call.assigns_all():
            write.extent = extent_of(target)
        self.log(storage, write)

    def new(self, stack: Stack, operation: str, serial: int, before: int, after: int) -> Write:
        write = Write(stack, operation, serial, before, after)
        write.module = self.thread.module_name
        write.in_backward = self.thread.backward is not None
        if threading.get_ident() != self.context.home_thread and not write.in_backward:
            write.thread = re.sub(r"Thread-\d+ \((.*)\)", r"\1", threading.current_thread().name)
        return write

    def log(self, storage: StorageRecord, write: Write) -> None:
        if self.tensors.touched is not None:
            self.tensors.touched.add(storage)
        if not write.tracked:
            self.context.latest_untracked_write = write.serial
        if storage.writes is None:
            storage.writes = []
        elif _continues(storage.writes[-1], write):
            storage.writes[-1].after = write.after
            storage.writes[-1].serial = write.serial
            return
        storage.writes.append(write)
        if len(storage.writes) > MOST_WRITES:
            storage.latest_dropped_write = storage.writes.pop(0).serial

    @without_gc
    def log_step(
        self, leaves: list[Leaf], before: list[int], after: list[int], stack: Stack, optimizer: events.Optimizer
    ) -> None:
        """Log a step's write to each parameter. One that leaves the version alone is fused, or goes through `.data`."""
        serial = next_serial()
        for leaf, old, new in zip(leaves, before, after, strict=True):
            storage = leaf.storage
            if storage is None:
                continue
            if old == new:
                self.context.latest_untracked_write = serial
            if storage.writes:
                last = storage.writes[-1]
                if last.stack is stack and last.after == old and last.optimizer is optimizer:
                    last.after = new
                    last.serial = serial
                    continue
            write = self.new(stack, "step", serial, old, new)
            write.optimizer = optimizer
            write.tracked = old != new
            self.log(storage, write)

    # Torch's own code writes to gradients out of the mode's sight: it clips, unscales, zeroes and decays them. That
    # matters only if a graph has saved one, for which the program must have fetched it.

    def saved_gradients(self, grads: Iterable[Tensor | None]) -> Versions:
        """Return those among the tensors that are a `.grad` which a graph may hold, with their versions."""
        found: Versions = []
        if self.context.was_any_grad_fetched and self.context.latest_operation > self.context.latest_freeing_backward:
            for grad in grads:
                storage = None if grad is None else self.tensors.known_storage(grad)
                if grad is not None and storage is not None and storage.gradients:
                    found.append((grad, storage, safe_version_of(grad)))
        return found

    def log_changed(self, before: Versions, stack: Stack, operation: str) -> None:
        serial = next_serial()
        for grad, storage, version in before:
            if safe_version_of(grad) != version:
                write = self.new(stack, operation, serial, version, safe_version_of(grad))
                write.extent = extent_of(grad)
                self.log(storage, write)

    def log_data_assignment(self, tensor: Tensor, old: StorageRecord | None, contents: object, stack: Stack) -> None:
        """Log `tensor.data = ...` on its new storage. `contents` is the fingerprint of what the tensor held before."""
        storage = self.tensors.storage(tensor)
        if storage is None:
            return
        version = safe_version_of(tensor)
        write = self.new(stack, "data", next_serial(), version, version)
        write.tracked = False
        write.fingerprint = contents
        write.address = address_of(tensor)
        # The tensor may be on its way back to the value that a graph saved, so its earlier assignments go with it.
        old_writes = (old and old.writes) or ()
        earlier = [each for each in old_writes if each.address is not None]
        if earlier:
            storage.writes = sorted({*(storage.writes or ()), *earlier[-8:]}, key=lambda each: each.serial)
        self.log(storage, write)


def _continues(last: Write, write: Write) -> bool:
    """Whether one entry can stand for both, so that a line in a loop doesn't fill the log."""
    if last.stack is not write.stack or last.fingerprint is not None or write.fingerprint is not None:
        return False
    return last.extent == write.extent and last.after in (write.before, write.after)


def write_past(storage: StorageRecord, version: int, serial: int) -> Write | None:
    """Return the tracked write that took the storage past `version`, after the operation with that serial."""
    for write in storage.writes or ():
        if write.tracked and write.before <= version < write.after and write.serial >= serial:
            return write
    return None


def later_write(saved: SavedTensor, serial: int) -> Write | None:
    """Return the first write to a saved tensor after the operation with that serial. It may have been undone."""
    storage = saved.storage
    for write in storage.writes or ():
        if write.serial <= serial or write.address not in (None, saved.address):
            continue
        if surely_overlaps(write, saved.extent, storage):
            if write.operation in RESHAPING_INPLACE:
                return None
            return write
    return None


def change_since(write: Write, storage: StorageRecord, readout: Readout) -> Magnitude:
    """Ask whether the storage still differs from what it was before the write: 1 if so, and 0 if that was undone."""
    if write.fingerprint is None:
        return Magnitude(1.0)
    return difference(write.fingerprint, fingerprint(storage), readout)


def surely_overlaps(write: Write, extent: tuple[int, int] | None, record: StorageRecord) -> bool:
    """Whether the write is known to have covered some of these bytes."""
    if write.optimizer is not None:
        return True
    storage = record()
    whole = extent if storage is None else (0, storage.nbytes())
    if whole is not None and whole in (extent, write.extent):
        return True
    if extent is None or write.extent is None:
        return False
    return extent[0] < write.extent[1] and write.extent[0] < extent[1]


def _alias(tensor: Tensor, storage: StorageRecord) -> Detached | None:
    if not storage.aliases:
        return None
    base = base_of(tensor)
    if base is not None:
        tensor = base
    return storage.aliases.get(address_of(tensor))


def _has_own_version(tensor: Tensor, storage: StorageRecord) -> bool:
    alias = _alias(tensor, storage)
    return alias is not None and alias.has_own_version


def _may_be_lost_alias(tensor: Tensor, storage: StorageRecord) -> bool:
    if not storage.lost_data_alias or tensor.requires_grad or isinstance(tensor, torch.nn.Parameter):
        return False
    return _alias(tensor, storage) is None
