"""What happens when an operation has run or raised, be it a torch function, a module seen as one, or a Function."""

from __future__ import annotations

import torch
from torch import Tensor

from autograd_probe.capture.checks.registry import Checks
from autograd_probe.capture.hooks.hand_updates import HandUpdates
from autograd_probe.capture.hooks.refusals import Refusals
from autograd_probe.capture.internals.tensors import versions_of
from autograd_probe.capture.state.part import Part, guarded
from autograd_probe.capture.state.provenance import next_serial
from autograd_probe.capture.state.running import RunningOp
from autograd_probe.capture.tracking.outputs import Outputs
from autograd_probe.capture.tracking.writes import Writes


class Operations(Part):
    writes: Writes
    outputs: Outputs
    hand_updates: HandUpdates
    checks: Checks
    refusals: Refusals

    def record_one(self, call: RunningOp, result: Tensor) -> None:
        """As `record`, for a single result. This is the hot path."""
        if call.versions is not None or not self.outputs.note_usual(call, result):
            self.record(call, [result])

    def record(self, call: RunningOp, results: list[Tensor]) -> None:
        serial = next_serial()
        written: list[Tensor] = []
        if call.versions:
            versions = versions_of(call.inputs)
            if versions != call.versions:
                written = self.writes.note(call, call.versions, versions, serial)
        is_outside_graph = self.outputs.note(call, results, written, serial)
        if written and is_outside_graph:
            self.hand_updates.note_writes(call, written, serial)

    @guarded
    def fail(self, call: RunningOp, error: BaseException) -> None:
        self.outputs.note_failure(call)
        if isinstance(error, RuntimeError) and torch.is_grad_enabled():
            self.checks.after_error(error, call)

    @guarded
    def fail_in_ddp(self, error: BaseException) -> None:
        """The running DistributedDataParallel model has raised."""
        if isinstance(error, RuntimeError):
            self.checks.after_error(error, None)
