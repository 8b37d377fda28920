"""In-place writes, kept for each live storage as ranges of versions."""

from __future__ import annotations

import re
import threading
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from autograd_probe import events
from autograd_probe.capture import internals
from autograd_probe.capture.forward.functions import Role, has_plain_form
from autograd_probe.capture.guard import Part, in_bulk
from autograd_probe.capture.records import Leaf, Stored, Trace, Write, next_serial
from autograd_probe.capture.tensors import MOST_ALIASES, extent_of, shape_of
from autograd_probe.source.lines import Stack

if TYPE_CHECKING:
    from autograd_probe.capture.forward.operations import Call

MOST_WRITES = 32
LARGEST_FINGERPRINT = 16 * 2**20  # for a write to a part of a storage
_LARGE_WRITE = events.Limit(
    f"a write through .data to a part of more than {LARGEST_FINGERPRINT >> 20} MiB was not checked; deep=True checks it"
)
_MANY_ALIASES = events.Limit(f"writes through .data were checked only for a tensor's latest {MOST_ALIASES} aliases")


class Swap(NamedTuple):
    leaf: Leaf | None
    stored: Stored | None
    fingerprint: object
    gradient_of: list[tuple[Leaf, bool]]
    extent: tuple[int, int] | None


class Writes(Part):
    def setup(self) -> None:
        self.latest_untracked = 0

    def prepare(self, call: Call, target: Tensor, stored: Stored) -> None:
        """A write that torch won't see may be undone later, which only the contents can show."""
        name = call.kind.name
        writes = call.kind.role is Role.ASSIGN or name.startswith("__i") or (name[-1] == "_" and name[-2] != "_")
        if writes and _has_own_counter(target, stored) and self._may_be_saved(stored):
            size = target.untyped_storage().nbytes()
            if size <= LARGEST_FINGERPRINT or extent_of(target) == (0, size):
                call.before = fingerprint(stored)
            else:
                self.recorder.emit(_LARGE_WRITE)
        elif writes and _may_be_lost_alias(target, stored) and self._may_be_saved(stored):
            self.recorder.emit(_MANY_ALIASES)

    def _may_be_saved(self, stored: Stored) -> bool:
        if stored.leaves:
            return any(leaf.pending for leaf in stored.leaves)
        return not stored.gradients and self.recorder.operations.latest > self.recorder.backward.latest_freeing

    def note(self, call: Call, earlier: list[int], versions: list[int], serial: int) -> list[Tensor]:
        """Log what the call wrote to, and return those tensors, with the base for a view that has a history."""
        written: list[Tensor] = []
        seen: set[int] = set()
        for tensor, before, after in zip(call.inputs, earlier, versions, strict=True):
            stored = self.tensors.stored(tensor) if before != after else None
            if before == after or (stored is not None and id(stored) in seen and len(call.inputs) < 8):
                continue  # another argument that is a view of the target moves with it
            base = internals.base_of(tensor)
            if stored is not None:
                seen.add(id(stored))
                write = self.new(call.stack, call.kind.name, serial, before, after)
                write.through_view, write.fingerprint = base is not None, call.before
                write.has_plain_form = has_plain_form(call.kind.name)
                write.tracked = not stored.aliases or not _has_own_counter(tensor, stored)
                if call.kind.role is not Role.ASSIGN or assigns_all(call):
                    write.extent = extent_of(tensor)
                self.log(stored, write)
            written.append(
                base if base is not None and base.grad_fn is not None and torch.is_grad_enabled() else tensor
            )
        return written

    def new(self, stack: Stack, operation: str, serial: int, before: int, after: int) -> Write:
        thread = self.thread
        write = Write(stack, operation, serial, before, after)
        write.module = thread.path
        write.in_backward = thread.backward is not None
        if threading.get_ident() != self.recorder.home and not write.in_backward:
            write.thread = re.sub(r"Thread-\d+ \((.*)\)", r"\1", threading.current_thread().name)
        return write

    def log(self, stored: Stored, write: Write) -> None:
        if not write.tracked:
            self.latest_untracked = write.serial
        if stored.writes is None:
            stored.writes = []
        elif stored.writes[-1].stack is write.stack and write.fingerprint is None:
            last = stored.writes[-1]
            if last.fingerprint is None and last.extent == write.extent and last.after in (write.before, write.after):
                last.after, last.serial = write.after, write.serial
                return
        stored.writes.append(write)
        if len(stored.writes) > MOST_WRITES:
            stored.dropped = stored.writes.pop(0).serial

    @in_bulk
    def log_step(
        self, leaves: list[Leaf], before: list[int], after: list[int], stack: Stack, optimizer: events.Optimizer
    ) -> None:
        """A step that leaves the version alone is fused, or writes through `.data`."""
        serial = next_serial()
        for leaf, old, new in zip(leaves, before, after, strict=True):
            stored = leaf.storage
            if stored is None:
                continue
            last = stored.writes[-1] if stored.writes else None
            if last is not None and last.stack is stack and last.after == old and last.optimizer is optimizer:
                last.after, last.serial = new, serial
            else:
                write = self.new(stack, "step", serial, old, new)
                write.optimizer, write.tracked = optimizer, old != new
                self.log(stored, write)
            if old == new:
                self.latest_untracked = serial

    def prepare_swap(self, tensor: Tensor) -> Swap:
        """Before `tensor.data = ...`."""
        leaf, stored = self.tensors.known_leaf(tensor), self.tensors.find(tensor)
        pending = stored is not None and self._may_be_saved(stored)
        gradient_of = self.recorder.gradients.owners_of(tensor, stored) if stored else []
        place = extent_of(tensor) if stored else None
        return Swap(leaf, stored, fingerprint(stored, tensor) if stored and pending else None, gradient_of, place)

    def note_swap(self, call: Call) -> None:
        tensor, value = call.args
        swap: Swap = call.before
        serial = next_serial()
        self.recorder.gradients.note_swap(swap, tensor, value, call.stack, serial)
        if swap.leaf is not None:
            self.tensors.move(swap.leaf, tensor)
            if swap.leaf.record is not None:
                swap.leaf.record.shape = shape_of(tensor)
        stored = self.tensors.stored(tensor)
        if stored is None or (stored is swap.stored and extent_of(tensor) == swap.extent):
            return
        earlier = [write for write in (swap.stored and swap.stored.writes) or () if write.address is not None]
        version = internals.safe_version_of(tensor)
        write = self.new(call.stack, "data", serial, version, version)
        write.tracked, write.fingerprint, write.address = False, swap.fingerprint, internals.address_of(tensor)
        if earlier:  # the tensor may be on its way back
            stored.writes = sorted({*(stored.writes or ()), *earlier[-8:]}, key=lambda entry: entry.serial)
        self.log(stored, write)


def spoiler(stored: Stored, version: int, serial: int) -> Write | None:
    """The write that took the storage past `version`, after the operation numbered `serial`."""
    for write in stored.writes or ():
        if write.tracked and write.before <= version < write.after and write.serial >= serial:
            return write
    return None


def fingerprint(stored: Stored, part: Tensor | None = None) -> object:
    """Equal for equal bytes, of the storage or of a part of it; None where they can't be read."""
    storage = stored()
    if storage is None or not _has_memory(storage):
        return None
    extent = (0, storage.nbytes()) if part is None else extent_of(part)
    if extent is None and type(part) is Tensor and not part.is_nested and storage.nbytes():  # it has gaps, as a column
        with internals.undispatched():
            part = part.detach().contiguous()
        storage, extent = part.untyped_storage(), extent_of(part)
    if extent is None or extent[1] > storage.nbytes():
        return None
    try:
        with internals.undispatched():
            content = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            first, last = -(-extent[0] // 8) * 8, extent[1] // 8 * 8
            if last <= first:
                return tuple(content[extent[0] : extent[1]].tolist())
            words = content[first:last].view(torch.int64)
            third = len(words) // 3  # sums of unequal parts notice most reorderings too
            sums = words[:third].sum(), words[third:].sum(), words[::17].sum()
            return *map(int, sums), *content[extent[0] : first].tolist(), *content[last : extent[1]].tolist()
    except RuntimeError:
        return None


def _has_memory(storage: torch.UntypedStorage) -> bool:
    """A wrapper subclass's storage has a size and no address, and reading it would crash the process."""
    try:
        return storage.device.type != "meta" and storage.data_ptr() != 0
    except RuntimeError:
        return False


def assigns_all(call: Call) -> bool:
    """As `x[:] = ...` does."""
    index = call.args[1] if call.kind.role is Role.ASSIGN else None
    return index is Ellipsis or (isinstance(index, slice) and index.start is index.stop is index.step is None)


def _alias(tensor: Tensor, stored: Stored) -> Trace | None:
    if not stored.aliases:
        return None
    base = internals.base_of(tensor)
    return stored.aliases.get(internals.address_of(tensor if base is None else base))


def _has_own_counter(tensor: Tensor, stored: Stored) -> bool:
    alias = _alias(tensor, stored)
    return alias is not None and alias.own_counter


def _may_be_lost_alias(tensor: Tensor, stored: Stored) -> bool:
    if not stored.lost_data_alias or tensor.requires_grad or isinstance(tensor, torch.nn.Parameter):
        return False
    return _alias(tensor, stored) is None
