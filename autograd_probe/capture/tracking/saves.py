"""Notes the saved tensors that the graph won't show later: those under saved-tensor hooks, and those of view writes.

The probe sets no saved-tensor hooks of its own, since they would switch torch's version check off. It chains onto
other people's, to learn what they hide.
"""

from __future__ import annotations

from collections.abc import Callable
from types import FrameType
from typing import Any

from torch import Tensor

from autograd_probe import events
from autograd_probe.capture.internals import checkpoints
from autograd_probe.capture.internals.code import is_torchs
from autograd_probe.capture.internals.compilers import hide_from_compiler
from autograd_probe.capture.internals.functions import UPDATING_STATISTICS
from autograd_probe.capture.internals.modules import own_buffers
from autograd_probe.capture.internals.nodes import grad_fn_of
from autograd_probe.capture.internals.tensors import address_of, base_of, safe_version_of
from autograd_probe.capture.naming import frames
from autograd_probe.capture.naming.saved_tensors import describe_saved
from autograd_probe.capture.state import sites
from autograd_probe.capture.state.arguments import (
    dtype_name,
    placement_of,
    tensors_in,
    tensors_within,
)
from autograd_probe.capture.state.fingerprints import fingerprint
from autograd_probe.capture.state.op import OP, HooksRegion, Op, SavedTensor, Saves
from autograd_probe.capture.state.own_frames import hide_own_frames
from autograd_probe.capture.state.part import Part, guarded
from autograd_probe.capture.state.provenance import next_serial
from autograd_probe.capture.state.readout import Readout
from autograd_probe.capture.state.running import RunningBackward, RunningOp
from autograd_probe.capture.tracking.hook_lines import code_behind
from autograd_probe.capture.tracking.writes import change_since, later_write

_KINDS_OF_REGION = {checkpoints.CHECKPOINT_HOOKS: "checkpoint", checkpoints.RECOMPUTATION_HOOKS: "recomputation"}


class SavedTensors(Part):
    readout: Readout

    def setup(self) -> None:
        # By the id of the hooks, while they are in force: their region, and the attributes of the chained hook
        self._regions: dict[int, tuple[HooksRegion, dict[str, Any]]] = {}

    def _as_it_is(
        self, tensor: Tensor, *, with_contents: bool = False, region: HooksRegion | None = None
    ) -> SavedTensor | None:
        """`region` is given for a tensor that a checkpoint saves."""
        storage = self.tensors.storage(tensor)
        if storage is None:
            return None
        contents = fingerprint(storage, tensor) if with_contents else None
        shape, extent, layout = placement_of(tensor)
        is_recomputed = region is not None and not storage.leaves and not self._is_older(tensor, region)
        return SavedTensor(
            storage, safe_version_of(tensor), shape, extent, address_of(tensor), contents, layout, is_recomputed
        )

    # Someone else's hooks

    @guarded
    def enter_hooks(self, hooks: Any, frame: FrameType) -> Callable[[Tensor], Any]:
        """Begin a region for a `saved_tensors_hooks`, and return the pack hook to use in place of its own."""
        thread = self.thread
        pack = hooks.pack_hook
        kind = _KINDS_OF_REGION.get(type(hooks), "hooks")
        stack = sites.stack_at(frame, thread.module_call)
        region = HooksRegion(kind, stack, thread.module_name, next_serial(), thread.region)
        if kind == "checkpoint":
            arguments = frames.variables_of(checkpoints.checkpoint_frame(frame))
            inputs, region.is_selective = checkpoints.checkpoint_call(arguments)
            region.inputs = tuple(filter(None, map(self._as_it_is, tensors_in(inputs))))
        region.module_record = thread.module_record
        region.is_foreign = not is_torchs(pack)
        region.unpack_code = code_behind(hooks.unpack_hook)
        thread.region = region
        self.context.has_hooks_regions = True

        def chained(tensor: Tensor) -> Any:
            try:
                if region.kind == "hooks":
                    packed = pack(tensor)
                    self._note_save(region, tensor, packed)
                    return packed
                self._note_save(region, tensor, tensor)  # first, since a recomputation stops by raising
                return pack(tensor)
            except BaseException as error:
                hide_own_frames(error)
                raise

        vars(chained).update(getattr(pack, "__dict__", {}))
        self._regions[id(hooks)] = region, vars(chained)
        hide_from_compiler(chained.__code__, callees_too=False)
        return chained

    @guarded
    def _note_save(self, region: HooksRegion, tensor: Tensor, packed: object) -> None:
        saved = self._as_it_is(tensor, region=region if region.kind == "checkpoint" else None)
        if saved is None or not self.context.is_recording:
            return
        if region.kind == "hooks":
            if all(self.tensors.known_storage(held) is not saved.storage for _, held in tensors_within(packed)):
                return  # they keep a copy, which no write can change
        self.thread.unclaimed_saves.append((saved, dtype_name(tensor)))

    def _is_older(self, tensor: Tensor, region: HooksRegion) -> bool:
        """Whether the tensor is an activation from before the checkpoint, or a buffer."""
        base = base_of(tensor)
        node = grad_fn_of(tensor if base is None else base)
        if node is not None:
            op = node.metadata.get(OP)  # there is none yet for the result of the operation in progress
            return op is not None and op.serial < region.serial
        if self.thread.module is None:
            return False
        storage = self.tensors.known_storage(tensor)
        return any(self.tensors.known_storage(buffer) is storage for _, buffer in own_buffers(self.thread.module))

    @guarded
    def leave_hooks(self, hooks: object) -> None:
        if id(hooks) not in self._regions:
            return
        region, copied_attributes = self._regions.pop(id(hooks))
        copied_attributes.clear()  # the graph keeps the hook, and must not keep what torch had hung on the original
        self.thread.region = region.outer
        self.thread.unclaimed_saves.clear()
        if region.kind == "recomputation" and self.context.backwards:
            backward = self.context.backwards[-1]
            backward.recomputed = region
            if backward.is_read:
                _note_writes_in_recomputation(region, backward, self.readout)

    # Operations

    def note(self, op: Op, call: RunningOp, outputs: list[Tensor], written: list[Tensor]) -> None:
        """Note what an operation saved: under hooks, in a write to a view, or with deep=True anywhere."""
        region = self.thread.region
        if region is not None:
            op.saves = Saves(region, self._claim(region, call, op.serial))
            return
        found: list[SavedTensor | None] = []
        if self.context.is_deep:
            new_outputs = [tensor for tensor in outputs if all(tensor is not given for given in call.inputs)]
            found += [self._as_it_is(tensor, with_contents=True) for tensor in (*call.inputs, *new_outputs)]
        if written and base_of(call.inputs[0]) is not None:
            # The node of a write to a view shows no slots. It saves its result after the write, and operands before.
            versions = [safe_version_of(call.inputs[0]), *(call.versions or ())[1:]]
            for saved, version in zip(map(self._as_it_is, call.inputs), versions, strict=False):
                found.append(saved and saved._replace(version=version))
        op.saves = Saves(None, tuple(filter(None, found)))

    def note_unfinished(self, call: RunningOp) -> None:
        if self.thread.region is not None:
            self._claim(self.thread.region, call, next_serial())

    def _claim(self, region: HooksRegion, call: RunningOp, serial: int) -> tuple[SavedTensor, ...]:
        """Give this call what was saved since the latest. Return those tensors that backward will use as they are."""
        saves = self.thread.unclaimed_saves
        if not saves:
            return ()
        self.thread.unclaimed_saves = []
        operation = events.Operation(call.stack, call.kind.name, self.thread.module_name, serial)
        kept: tuple[SavedTensor, ...] = ()
        for saved, dtype in saves:
            if region.kind != "hooks":
                region.saves.append((operation, saved, dtype))
            if not saved.is_recomputed:
                kept += (saved,)
        return kept


def _note_writes_in_recomputation(region: HooksRegion, backward: RunningBackward, readout: Readout) -> None:
    """A recomputation's tensors are gone once it has been used, so this can't wait for a check after the backward."""
    for operation, saved, _ in region.saves:
        if not saved.storage.writes or operation.name in UPDATING_STATISTICS:
            continue
        write = later_write(saved, operation.serial)
        if write is not None:
            described = describe_saved(operation, saved.storage, saved.shape, saved.version)
            event = events.UntrackedWrite(backward.event, described, write, "checkpoint")
            backward.untracked_writes.append((event, change_since(write, saved.storage, readout)))
