"""Looks for saved tensors that were changed in a way that torch can't notice, so that backward is silently wrong."""

from __future__ import annotations

from collections.abc import Iterator

from torch import Tensor

from autograd_probe import events
from autograd_probe.capture.checks.check import Check
from autograd_probe.capture.checks.compiled_saves import saver_inside
from autograd_probe.capture.internals import nodes
from autograd_probe.capture.internals.derivatives import RUNNING_STATISTICS
from autograd_probe.capture.internals.functions import UPDATING_STATISTICS
from autograd_probe.capture.internals.tensors import address_of, safe_version_of
from autograd_probe.capture.naming.saved_tensors import describe_saved
from autograd_probe.capture.state.arguments import extent_of, layout_of, shape_of
from autograd_probe.capture.state.fingerprints import difference, fingerprint
from autograd_probe.capture.state.op import HooksRegion, Op
from autograd_probe.capture.state.provenance import StorageRecord, Write
from autograd_probe.capture.state.readout import Magnitude, Readout
from autograd_probe.capture.state.running import RunningBackward
from autograd_probe.capture.tracking.writes import MOST_WRITES, change_since, later_write, surely_overlaps
from autograd_probe.interrupts import let_interrupt_pass

_MANY_WRITES = events.Limit(f"only the latest {MOST_WRITES} writes to a saved tensor were checked")


class UntrackedWrites(Check):
    readout: Readout

    def before_backward(self, backward: RunningBackward) -> None:
        context = self.context
        if not context.is_sound:  # it might not know which saves have hooks, and run them
            return
        if not (context.has_hooks_regions or context.is_deep or self._was_any_write_since_forward(backward)):
            return
        graph = backward.graph
        for number in self._suspects(backward):
            op = graph.ops[number]
            if op is None or op.stack is None:
                continue
            if op.saves.region is not None:
                self._check_under_hooks(op, op.saves.region, backward)
            elif op.serial < context.latest_untracked_write or context.is_deep:
                for slot, tensor in _saved_by(graph.nodes[number]):
                    storage = self.tensors.storage(tensor)
                    if storage is not None:
                        self._check_slot(number, op, slot, tensor, storage, backward)

    def _suspects(self, backward: RunningBackward) -> list[int]:
        """Return the nodes to check, the latest first. Under hooks, most saved tensors have had no write since."""
        ops = backward.graph.ops
        numbers = backward.plan.executed
        if not self.context.is_deep and not self._was_any_write_since_forward(backward):
            written = {op for op in backward.graph.distinct_ops if op.saves.tensors and _has_later_write(op)}
            numbers = [number for number in numbers if ops[number] in written] if written else []
        return sorted(numbers, key=backward.graph.serial_of, reverse=True)

    def after_backward(self, backward: RunningBackward) -> None:
        """Only a backward that torch lets through is silently wrong."""
        if backward.has_failed:
            return
        if backward.untracked_writes:
            self.readout.later(self._report, backward.untracked_writes)

    def _report(self, writes: list[tuple[events.UntrackedWrite, Magnitude]]) -> None:
        """Report each line that wrote once."""
        reported = set()
        for event, change in writes:
            culprit = event.write or event.saved.operation  # if the write is unknown, the line that saved stands for it
            line = culprit and culprit.stack
            if change.value > 0 and line not in reported:
                reported.add(line)
                self.context.emit(event)

    def _was_any_write_since_forward(self, backward: RunningBackward) -> bool:
        latest = self.context.latest_untracked_write
        return bool(latest) and any(0 < op.serial < latest for op in backward.graph.distinct_ops)

    def _check_under_hooks(self, op: Op, region: HooksRegion, backward: RunningBackward) -> None:
        """Under saved-tensor hooks torch checks no version at all, so any write counts."""
        if op.kind.torch_name in UPDATING_STATISTICS:
            return
        for saved in op.saves.tensors:
            if saved.storage.latest_dropped_write > op.serial:
                self.context.emit(_MANY_WRITES)
            write = later_write(saved, op.serial)
            if write is not None:
                described = describe_saved(op.described(), saved.storage, saved.shape, saved.version)
                event = events.UntrackedWrite(backward.event, described, write, region.kind)
                backward.untracked_writes.append((event, change_since(write, saved.storage, self.readout)))

    def _check_slot(
        self, number: int, op: Op, slot: str, tensor: Tensor, storage: StorageRecord, backward: RunningBackward
    ) -> None:
        if storage.latest_dropped_write > op.serial and not op.saves.tensors:
            self.context.emit(_MANY_WRITES)
        if slot in RUNNING_STATISTICS:
            return
        change, write = _change(op, tensor, storage, self.readout)
        if change is not None:
            saver = saver_inside(backward.graph, number, storage, self.tensors) if op.is_compiled else None
            operation = saver.operation if saver else op.described()
            described = describe_saved(operation, storage, shape_of(tensor), safe_version_of(tensor))
            described.slot = slot
            backward.untracked_writes.append((events.UntrackedWrite(backward.event, described, write), change))


def _has_later_write(op: Op) -> bool:
    return any(write.serial > op.serial for saved in op.saves.tensors for write in saved.storage.writes or ())


def _saved_by(node: nodes.Node) -> Iterator[tuple[str, Tensor]]:
    """Yield the node's saved tensors with their slots, as far as they unpack and have no hooks."""
    for slot in nodes.saved_slots(node):
        if any(map(nodes.is_hooked, nodes.raw_saved(node, slot))):
            continue
        try:
            tensors = nodes.unpack(node, slot)
        except RuntimeError as error:  # the backward will raise this too
            let_interrupt_pass(error)
            continue
        for tensor in tensors:
            yield slot, tensor


def _change(op: Op, tensor: Tensor, storage: StorageRecord, readout: Readout) -> tuple[Magnitude | None, Write | None]:
    """Ask whether a saved tensor has changed, if there is cause to, and return with that the write that would have."""
    extent = extent_of(tensor)
    untracked = [write for write in storage.writes or () if write.serial > op.serial and not write.tracked]
    untracked = [write for write in untracked if write.address in (None, address_of(tensor))]
    for saved in op.saves.tensors:  # with deep=True, these have the contents from the time of the save
        is_this = saved.storage is storage and saved.extent == extent and (extent or saved.layout == layout_of(tensor))
        if is_this and saved.fingerprint is not None:
            return difference(saved.fingerprint, fingerprint(storage, tensor), readout), next(iter(untracked), None)
    untracked = [write for write in untracked if write.address or surely_overlaps(write, extent, storage)]
    if not untracked:
        return None, None
    first = untracked[0]
    if first.fingerprint is None:  # a second write may have undone the first, as in SAM
        is_certain = len(untracked) == 1 and first.optimizer is not None
        return Magnitude(float(is_certain)), first
    now = fingerprint(storage, tensor if first.address else None)
    return difference(first.fingerprint, now, readout), first
