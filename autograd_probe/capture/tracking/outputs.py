"""Looks at an operation's results once it has run. This is the second half of the hot path."""

from __future__ import annotations

from torch import Tensor

from autograd_probe.capture.internals.nodes import grad_fn_of, lacks_derivative, next_sequence_number, sequence_number
from autograd_probe.capture.internals.tensors import base_of
from autograd_probe.capture.state.op import OP
from autograd_probe.capture.state.part import Part
from autograd_probe.capture.state.provenance import next_serial
from autograd_probe.capture.state.running import RunningOp
from autograd_probe.capture.tracking.arithmetic import ArithmeticNotes
from autograd_probe.capture.tracking.cuts import Cuts
from autograd_probe.capture.tracking.finite_values import FiniteValues
from autograd_probe.capture.tracking.op_records import OpRecords
from autograd_probe.capture.tracking.saves import SavedTensors


class Outputs(Part):
    records: OpRecords
    saves: SavedTensors
    arithmetic: ArithmeticNotes
    cuts: Cuts
    values: FiniteValues

    def note_usual(self, call: RunningOp, result: Tensor) -> bool:
        """Do as `note` for the one result of a call that writes nothing, if that has a new node. Return whether so."""
        end_node = next_sequence_number()
        if end_node == call.first_node or self.context.is_deep:
            return False
        node = grad_fn_of(result)
        if node is None or OP in node.metadata:
            return False
        op = node.metadata[OP] = self.records.new(call, result, end_node, next_serial())
        self.records.secure(op, result, node)
        if self.thread.region:
            self.saves.note(op, call, [result], [])
        if call.kind.is_arithmetic:
            self.arithmetic.note(op, call)
        return True

    def note(self, call: RunningOp, results: list[Tensor], written: list[Tensor], serial: int) -> bool:
        """Put an Op on each new node, and note the provenance of the rest. Return whether there was any such rest."""
        end_node = next_sequence_number()
        changed = results
        if written and not (results and results[0] is written[0] is written[-1]):
            changed = [*results, *written]
        op = None
        has_detached = False
        for tensor in changed:
            if not tensor.requires_grad:
                has_detached = True
                continue
            if end_node == call.first_node and not lacks_derivative(tensor):  # it made no node
                continue
            node = grad_fn_of(tensor)
            if node is None:
                continue
            metadata = node.metadata
            # A new node may already bear a record without a line, if a backward ran inside the operation.
            if OP not in metadata or (metadata[OP].stack is None and sequence_number(node) >= call.first_node):
                op = metadata[OP] = op or self.records.new(call, tensor, end_node, serial)
                self.records.secure(op, tensor, node)
        is_deep = self.context.is_deep
        if op is None:
            has_detached = True
        else:
            if is_deep or self.thread.region or (written and base_of(call.inputs[0]) is not None):
                self.saves.note(op, call, results, written)
            if call.kind.is_arithmetic:
                self.arithmetic.note(op, call)
        if has_detached:
            self.cuts.note(call, results, written)
        if is_deep:
            self.values.follow_forward(call, op, results or written)
        return has_detached

    def note_failure(self, call: RunningOp) -> None:
        """The operation raised. That is also how a checkpoint's recomputation stops at its last saved tensor."""
        self.saves.note_unfinished(call)
