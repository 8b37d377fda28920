"""Tensors that were saved for backward, and changes to them that torch can't notice.

The probe sets no saved-tensor hooks of its own, since they would switch torch's check off.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any

from torch import Tensor

from autograd_probe import events
from autograd_probe.capture import internals, sites
from autograd_probe.capture.forward.writes import MOST_WRITES, fingerprint
from autograd_probe.capture.guard import Part, guarded
from autograd_probe.capture.internals import grad_fn_of
from autograd_probe.capture.naming import variables
from autograd_probe.capture.records import OP, Kept, Op, Region, Stored, Write, next_serial
from autograd_probe.capture.tensors import extent_of, shape_of, tensors_in, tensors_within
from autograd_probe.source.lines import Origin

if TYPE_CHECKING:
    from autograd_probe.capture.backward.runs import Run
    from autograd_probe.capture.forward.operations import Call

_STATISTICS = ("running_mean", "running_var")  # saved by batch norm, and not used by its backward in training
_RESHAPING = frozenset({"unsqueeze_", "squeeze_", "t_", "transpose_"})
_MANY_WRITES = events.Limit(f"only the latest {MOST_WRITES} writes to a saved tensor were checked")


class Saved(Part):
    def setup(self) -> None:
        self.any_regions = False
        self._regions: dict[int, tuple[Region, dict[str, Any]]] = {}  # by the id of the hooks, while they are in force

    def kept(self, tensor: Tensor, *, with_contents: bool = False) -> Kept | None:
        stored = self.tensors.stored(tensor)
        if stored is None:
            return None
        contents = fingerprint(stored, tensor) if with_contents else None
        version, address = internals.safe_version_of(tensor), internals.address_of(tensor)
        return Kept(stored, version, shape_of(tensor), extent_of(tensor), address, contents, _place(tensor))

    # Someone else's hooks

    @guarded
    def enter_hooks(self, hooks: Any, frame: FrameType) -> Callable[[Tensor], Any]:
        """The pack hook to use in place of theirs."""
        thread, pack = self.thread, hooks.pack_hook
        kinds = {internals.CHECKPOINT_HOOKS: "checkpoint", internals.RECOMPUTATION_HOOKS: "recomputation"}
        stack, module = sites.stack_at(frame, thread.base), thread.path
        region = Region(kinds.get(type(hooks), "hooks"), stack, module, next_serial(), thread.region)
        if region.kind == "checkpoint":
            while frame.f_code.co_name == "__enter__" and frame.f_back:
                frame = frame.f_back
            inputs, region.selective = internals.checkpoint_call(variables.of_frame(frame))
            region.inputs = tuple(kept for tensor in tensors_in(inputs) if (kept := self.kept(tensor)))
        region.foreign = not str(getattr(pack, "__module__", "")).startswith("torch.")
        thread.region, self.any_regions = region, True

        def chained(tensor: Tensor) -> Any:
            if region.kind == "hooks":
                packed = pack(tensor)
                self._note_save(region, tensor, packed)
                return packed
            self._note_save(region, tensor, tensor)  # first, since a recomputation stops by raising
            return pack(tensor)

        vars(chained).update(getattr(pack, "__dict__", {}))
        self._regions[id(hooks)] = region, vars(chained)
        internals.hide_from_compiler(chained.__code__, callees_too=False)
        return chained

    @guarded
    def _note_save(self, region: Region, tensor: Tensor, packed: object) -> None:
        kept = self.kept(tensor)
        if kept is None or not self.recorder.recording:
            return
        if region.kind == "hooks":
            if all(self.tensors.find(held) is not kept.storage for _, held in tensors_within(packed)):
                return  # they keep a copy, which no write can spoil
        elif region.kind == "checkpoint":
            kept = kept._replace(inside=not kept.storage.leaves and not self._is_older(tensor, region))
        self.thread.unclaimed.append((kept, str(tensor.dtype).removeprefix("torch.")))

    def _is_older(self, tensor: Tensor, region: Region) -> bool:
        """Whether it is an activation from before the checkpoint, or a buffer."""
        base = internals.base_of(tensor)
        if (node := grad_fn_of(tensor if base is None else base)) is not None:
            op = node.metadata.get(OP)  # none yet, for the result of the operation in progress
            return op is not None and op.serial < region.serial
        running = self.thread.running
        stored = self.tensors.find(tensor)
        return running is not None and any(self.tensors.find(b) is stored for _, b in internals.own_buffers(running))

    @guarded
    def leave_hooks(self, hooks: object) -> None:
        if id(hooks) not in self._regions:
            return
        region, copied = self._regions.pop(id(hooks))
        copied.clear()  # the graph keeps the hook, and must not keep what torch had hung on the original
        self.thread.region = region.outer
        self.thread.unclaimed.clear()
        run = self.recorder.backward.active[-1] if self.recorder.backward.active else None
        if region.kind == "recomputation" and run is not None:
            run.recomputed = region
            for operation, kept, _ in region.saves if run.mark else ():
                if "_norm" not in operation.name and (write := _later_write(kept, operation.serial)):
                    assert run.mark
                    saved = self.described(operation, kept.storage, kept.shape, kept.version)
                    run.deferred.append(events.UntrackedWrite(run.mark.event, saved, write, "checkpoint"))

    def note(self, op: Op, call: Call, outputs: list[Tensor], written: list[Tensor]) -> None:
        """What the operation's nodes won't show later."""
        region = op.region = self.thread.region
        if region is not None:
            op.kept = self._claim(region, call, op.serial)
        elif self.recorder.deep:
            tensors = [*call.inputs, *(t for t in outputs if all(t is not given for given in call.inputs))]
            op.kept = tuple(kept for tensor in tensors if (kept := self.kept(tensor, with_contents=True)))
        if region is None and written and internals.base_of(call.inputs[0]) is not None:
            # The node of a write to a view shows no slots. It saves its result after the write, and operands before.
            versions = [internals.safe_version_of(call.inputs[0]), *(call.versions or ())[1:]]
            found = zip(map(self.kept, call.inputs), versions, strict=False)
            op.kept += tuple(kept._replace(version=version) for kept, version in found if kept)

    def note_unfinished(self, call: Call) -> None:
        if self.thread.region is not None:
            self._claim(self.thread.region, call, next_serial())

    def _claim(self, region: Region, call: Call, serial: int) -> tuple[Kept, ...]:
        saves, self.thread.unclaimed = self.thread.unclaimed, []
        if region.kind != "hooks":
            module = self.thread.path
            operation = events.Operation(call.stack, call.kind.name, module, serial)
            region.saves += [(operation, kept, dtype) for kept, dtype in saves]
        return tuple(kept for kept, _ in saves if not kept.inside)

    # Before a backward

    def check(self, run: Run) -> None:
        assert run.graph and run.plan and run.mark
        ops, recorder = run.graph.ops, self.recorder
        since = recorder.writes.latest_untracked
        if not recorder.is_sound:  # it might not know which saves have hooks, and run them
            return
        if not (self.any_regions or recorder.deep or since > self._oldest(run)):
            return
        found: dict[object, events.UntrackedWrite] = {}
        memory: dict[events.Module | None, dict[int, int]] = collections.defaultdict(dict)
        counts: collections.Counter[events.Module | None] = collections.Counter()
        counted: set[int] = set()
        for number in sorted(run.plan.runs, key=run.graph.serial_of, reverse=True):
            op = ops[number]
            if op is None or (operation := op.described()) is None:
                continue
            if op.region is not None:
                for kept in op.kept if "_norm" not in op.name else ():
                    if kept.storage.dropped > op.serial:
                        recorder.emit(_MANY_WRITES)
                    if (write := _later_write(kept, op.serial)) and write.stack not in found:
                        saved = self.described(operation, kept.storage, kept.shape, kept.version)
                        found[write.stack] = events.UntrackedWrite(run.mark.event, saved, write, op.region.kind)
            elif op.serial < since or recorder.deep:
                for slot, tensor in saved_by(run.graph.nodes[number]):
                    if (stored := self.tensors.stored(tensor)) is None:
                        continue
                    counts[op.module] += 1
                    if stored.dropped > op.serial and not op.kept:
                        recorder.emit(_MANY_WRITES)
                    if id(stored) not in counted and not stored.leaves:
                        counted.add(id(stored))
                        memory[op.module][id(stored)] = tensor.untyped_storage().nbytes()
                    changed, write = (False, None) if slot in _STATISTICS else _change(op, tensor, stored)
                    if changed and (key := write.stack if write else id(stored)) not in found:
                        saved = self.described(operation, stored, shape_of(tensor), internals.safe_version_of(tensor))
                        saved.slot = slot
                        found[key] = events.UntrackedWrite(run.mark.event, saved, write)
        run.deferred += found.values()
        if recorder.deep and counts:
            totals = {module: (count, sum(memory[module].values())) for module, count in counts.items()}
            run.deferred.append(events.SavedMemory(run.mark.event, totals))

    def _oldest(self, run: Run) -> int:
        assert run.graph
        if not self.recorder.writes.latest_untracked:
            return 0
        return min((op.serial for op in run.graph.distinct if op.serial), default=2**62)

    def described(
        self, operation: events.Operation | None, stored: Stored | None, shape: tuple[int, ...], version: int
    ) -> events.Saved:
        saved = events.Saved(operation, shape, version)
        named = [leaf.record for leaf in (stored.leaves if stored else ()) if leaf.record and not leaf.record.is_input]
        if len(named) == 1:
            saved.parameter, saved.shape = named[0], named[0].shape
        return saved

    def add_name(self, saved: events.Saved, stored: Stored | None) -> None:
        """From the modules' buffers, or the user's variables. This is slow, so it is for findings only."""
        if saved.parameter is not None or stored is None:
            return
        for known in list(self.recorder.names.modules.values()):
            for key, buffer in internals.own_buffers(module) if (module := known.module()) is not None else ():
                if self.tensors.find(buffer) is stored:
                    saved.name, saved.is_buffer = f"{known.record.name}.{key}", True
                    return
        for variable in variables.search(Origin.USER):
            if issubclass(type(variable.value), Tensor) and self.tensors.find(variable.value) is stored:
                if shape_of(variable.value) == saved.shape:
                    saved.name = variable.name
                    return


def saved_by(node: internals.Node) -> Iterator[tuple[str, Tensor]]:
    """Those that unpack, and have no hooks."""
    for slot in internals.saved_slots(node):
        if not any(map(internals.is_hooked, internals.raw_saved(node, slot))):
            try:
                yield from [(slot, tensor) for tensor in internals.unpack(node, slot)]
            except RuntimeError:
                continue


def _place(tensor: Tensor) -> object:
    return None if tensor.is_nested else (tensor.storage_offset(), tensor.size(), tensor.stride())


def _later_write(kept: Kept, serial: int) -> Write | None:
    for write in kept.storage.writes or ():
        if (
            write.serial > serial
            and write.address in (None, kept.address)
            and _overlaps(write, kept.extent, kept.storage)
        ):
            undone = write.fingerprint is not None and write.fingerprint == fingerprint(kept.storage)
            return None if undone or write.operation in _RESHAPING else write
    return None


def _change(op: Op, tensor: Tensor, stored: Stored) -> tuple[bool, Write | None]:
    """Whether a saved tensor is no longer what it was, and by which write."""
    extent, address = extent_of(tensor), internals.address_of(tensor)
    later = [w for w in stored.writes or () if w.serial > op.serial and not w.tracked and w.address in (None, address)]
    for kept in op.kept:
        if (
            kept.storage is stored
            and kept.fingerprint is not None
            and kept.extent == extent
            and (extent or kept.place == _place(tensor))
        ):
            return fingerprint(stored, tensor) not in (None, kept.fingerprint), next(iter(later), None)
    later = [write for write in later if write.address or _overlaps(write, extent, stored)]
    if not later:
        return False, None
    first = later[0]
    if first.fingerprint is not None:
        return fingerprint(stored, tensor if first.address else None) not in (None, first.fingerprint), first
    return len(later) == 1 and first.optimizer is not None, first


def _overlaps(write: Write, extent: tuple[int, int] | None, stored: Stored) -> bool:
    """Only where that is certain."""
    storage = stored()
    whole = (0, storage.nbytes()) if storage is not None else extent
    if write.optimizer is not None or (whole is not None and whole in (extent, write.extent)):
        return True
    return (
        extent is not None and write.extent is not None and extent[0] < write.extent[1] and write.extent[0] < extent[1]
    )
