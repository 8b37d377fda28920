"""What the split into terms needs to know about a sum, a product or an assignment, and the graph won't tell."""

from __future__ import annotations

import ast
import collections
from types import FrameType
from typing import TYPE_CHECKING, Any

from torch import Tensor

from autograd_probe.capture import internals
from autograd_probe.capture.forward.functions import OTHER, Role
from autograd_probe.capture.guard import Part
from autograd_probe.capture.internals import grad_fn_of
from autograd_probe.capture.naming import variables
from autograd_probe.capture.records import OP, Op, Trace
from autograd_probe.source.holders import holders_of
from autograd_probe.source.lines import Stack
from autograd_probe.source.syntax import brief, expression_at

if TYPE_CHECKING:
    from autograd_probe.capture.forward.operations import Call

MOST_SLOTS = 32  # a longer list holds steps in time, not terms
SEARCHES_IN_VAIN = 3


class Arithmetic(Part):
    def setup(self) -> None:
        self._misses: collections.Counter[Stack] = collections.Counter()

    def note(self, op: Op, call: Call) -> None:
        role, target = call.kind.role, call.inputs[0]
        if call.kind.name.endswith("_") and not call.kind.name.startswith("__") or role is Role.ASSIGN:
            self._note_slot(op, call, target)
        if role is Role.SCALE:
            op.zero = call.kind.stem.startswith("mul") and any(map(_is_zero, call.args))
            if any(type(factor) in (int, float) and factor < 0 for factor in call.args):
                op.has_negative_factor, op.form = True, (*op.form, "-")
            if call.kind.stem not in ("mul", "multiply") and not target.requires_grad:
                op.kind = OTHER  # a reciprocal
        elif target.dim() <= 1:
            self._note_summands(op, call)
        if op.zero or op.dead or op.slot is not None:
            op.form += (op.zero, op.slot, [(trace.stack, trace.cuts) for trace, _ in op.dead])

    def _note_slot(self, op: Op, call: Call, target: Tensor) -> None:
        if call.kind.role is Role.ASSIGN:
            index, value = call.args[1:]
            if type(index) is int and target.dim() == 1:
                op.slot = index % len(target)
                op.to_itself = isinstance(value, Tensor) and internals.base_of(value) is target
        elif (base := internals.base_of(target)) is not None and base.dim() == 1 and target.numel() == 1:
            op.slot = int(target.storage_offset() - base.storage_offset()) // max(base.stride(0), 1)

    def _note_summands(self, op: Op, call: Call) -> None:
        subtracts = call.kind.stem in ("sub", "subtract", "rsub")
        summands = call.args[:2] if call.kind.role is Role.SUM else call.inputs[call.kind.role is Role.ASSIGN :]
        unlabelled = False
        for position, summand in enumerate(summands):
            trace: Trace | None = None
            if isinstance(summand, Tensor):
                trace = self.tensors.trace(summand)
                if isinstance(trace, Op):
                    unlabelled |= trace.label is None and trace.stack is not call.stack
                    if not trace.scalar:
                        self.recorder.nan_losses.check_value(trace, summand)
                elif trace is None:
                    trace = self._through_python(call, position)
            elif isinstance(summand, float) and summand:
                trace = self._through_python(call, position)
            if trace is not None and not trace.has_history and trace.cuts and not trace.zero:
                op.dead += ((trace, subtracts and (position == 1) != (call.kind.stem == "rsub")),)
        if unlabelled and self._misses[call.stack] < SEARCHES_IN_VAIN:
            self._misses[call.stack] = 0 if self.label(call.frame, call.stack) else self._misses[call.stack] + 1

    def _through_python(self, call: Call, position: int) -> Trace | None:
        cuts = self.recorder.cuts
        if call.kind.role is not Role.SUM or cuts.through_python(call.stack) is None:
            return None
        at = expression_at(call.stack.innermost)
        operands: list[ast.expr] = []
        match at and at[1]:
            case ast.BinOp(left=left, right=right):
                operands = [left, right]
            case ast.AugAssign(value=value) | ast.Call(func=ast.Name(id="sum"), args=[value, *_]):
                operands = [value]
        # Python may have swapped the operands: take the one that is a number by the source, if just one is.
        found = [(operand, trace) for operand in operands if (trace := cuts.through_python(call.stack, operand))]
        if len(found) != 1 or not self._is_new(found[0][1], call):
            return None
        operand, trace = found[0]
        names = [
            node for node in ast.walk(operand) if isinstance(node, ast.Name) and cuts.through_python(call.stack, node)
        ]
        trace.weighted = isinstance(operand, ast.BinOp)
        trace.variable = names[0].id if len(names) == 1 and not isinstance(operand, ast.Call) else ""
        if not trace.variable and at and trace.stack and not holders_of(trace.stack):
            trace.variable = brief(at[0].text(operand), 48)
        return trace

    def _is_new(self, trace: Trace, call: Call) -> bool:
        """A running sum that already holds the number would otherwise seem to add it at each later line."""
        return not any(
            taint.stack is trace.cuts[0].stack
            for source in call.traces
            if isinstance(source, Op) and source.stack is not call.stack
            for taint in source.cuts
        )

    def label(self, frame: FrameType | None, stack: Stack) -> bool:
        """Note the keys and slots under which containers hold terms; the source shows only literal ones."""
        found = False
        for name, value, is_field in variables.nearby(frame):
            if isinstance(value, dict):
                entries = [(key, item, True) for key, item in _latest(value) if isinstance(key, str)]
            elif type(value) in (list, tuple) and len(value) <= MOST_SLOTS:
                entries = [(f"{name}[{index}]", item, False) for index, item in enumerate(value)]
            else:
                entries = [(name, value, True)] if stack.lacks_source or is_field else []
            for label, item, is_key in entries:
                op = _op_of(item)
                if op is not None and (op.label is None or (is_key and not op.label[1])):
                    op.label, found = (label, is_key), True
                    op.form += (label,)
        return found


def _latest(container: dict[Any, Any]) -> list[tuple[Any, Any]]:
    """The entries back to the first that has a label, so that a growing dict isn't read again and again."""
    entries: list[tuple[Any, Any]] = []
    for key in reversed(dict.keys(container)):
        item = dict.__getitem__(container, key)
        op = _op_of(item)
        if (op is not None and op.label == (key, True)) or (op is None and len(entries) > 64):
            break
        entries.append((key, item))
    return entries


def _op_of(value: object) -> Op | None:
    if not issubclass(type(value), Tensor) or not isinstance(value, Tensor):
        return None
    if not value.requires_grad or value.dim() > 1:
        return None
    may_be_stale = internals.base_of(value) is not None and internals.safe_version_of(value)
    if may_be_stale or grad_fn_of(value) is None:
        return None
    op: Op | None = grad_fn_of(value).metadata.get(OP)
    return op


def _is_zero(factor: object) -> bool:
    if type(factor) is Tensor and factor.is_cpu and factor.dim() == 0 and not factor.requires_grad:
        with internals.undispatched():
            return factor.item() == 0
    return isinstance(factor, (int, float)) and factor == 0
