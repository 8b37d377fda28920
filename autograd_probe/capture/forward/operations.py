"""Each operation: its line, what fed it, what it wrote to, and the nodes that it made. This is the hot path."""

from __future__ import annotations

from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from autograd_probe import events
from autograd_probe.capture import internals, sites
from autograd_probe.capture.backward.fuses import DEEP, SPAN, add_fuse
from autograd_probe.capture.forward.functions import Kind
from autograd_probe.capture.guard import Part, guarded
from autograd_probe.capture.internals import Node, base_of, grad_fn_of, next_sequence_number, unobserved, versions_of
from autograd_probe.capture.records import OP, Leaf, Op, Taint, Trace, merged_cuts, next_serial
from autograd_probe.capture.tensors import MOST_ALIASES, tensors_in, tensors_nested
from autograd_probe.source.lines import Origin, Stack

Through = Callable[[Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]

# These change gradients without changing which losses they came from.
_KEEPING_GRADIENTS = ("/nn/utils/clip_grad.py", "/distributed/fsdp/", "/nn/parallel/distributed.py")
_MANY_ORIGINS = events.Limit(f"only a tensor's latest {MOST_ALIASES} aliases keep the line that cut them")


class Call:
    """An operation in progress."""

    __slots__ = ("kind", "stack", "args", "inputs", "traces", "versions", "first", "frame", "before", "outer")
    kind: Kind
    stack: Stack
    args: tuple[Any, ...]
    inputs: list[Tensor]
    traces: list[Trace]
    versions: list[int] | None
    first: int
    frame: FrameType
    before: Any  # what a special function, or a write that torch won't see, needs to know afterwards
    outer: Any  # what had switched grad mode off before a custom Function did


def _directly(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


class Operations(Part):
    def setup(self) -> None:
        self._ignored: dict[Stack, bool] = {}
        self._criteria: set[Stack] = set()
        self.latest = 0  # the serial of the latest operation with a history

    def begin(
        self, kind: Kind, frame: FrameType, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Through, Call | None]:
        """How to make the call, and what `finish` needs; None if the call is not recorded."""
        recorder = self.recorder
        try:
            frame = sites.caller_of(frame)
            stack = sites.stack_at(frame, self.thread.base)
            through = sites.trampoline(frame, stack.line)
            if kwargs:
                internals.allow_for_detour(kwargs)
            if not recorder.recording:
                recorder.drop_inert_mode()
                return through, None
            if internals.transform_level() is not None or internals.tracing_state():
                return through, None
            if self._ignored.get(stack, True) and self._is_ignored(stack, kind):
                return through, None
            with unobserved():
                return through, self.start(kind, stack, frame, args, kwargs)
        except Exception as error:
            recorder.fault(error)
            return _directly, None

    def _is_ignored(self, stack: Stack, kind: Kind) -> bool:
        ignored = self._ignored.get(stack)
        if ignored is None:
            line = stack.line
            file = line.file.replace("\\", "/")
            unscales = file.endswith("/amp/grad_scaler.py") and line.function not in ("scale", "apply_scale")
            is_compiled = stack.passes("/_aot_autograd/")  # some backends run their graphs as Python, and most don't
            ignored = unscales or is_compiled or any(part in file for part in _KEEPING_GRADIENTS)
            ignored = self._ignored[stack] = ignored and line.origin is Origin.TORCH
        return ignored and kind.name != "_set_grad_enabled"

    def start(
        self, kind: Kind, stack: Stack, frame: FrameType, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Call | None:
        call = Call()
        call.kind, call.stack, call.args = kind, stack, args
        call.frame, call.before = frame, None
        if kind.is_special:
            return self.recorder.attributes.before(call)
        find = tensors_nested if kind.is_factory else tensors_in
        inputs = call.inputs = find((*args, *kwargs.values()) if kwargs else args)
        may_write = not kind.only_reads or (kwargs and (kwargs.get("inplace") or "out" in kwargs))
        call.versions = versions_of(inputs) if may_write else None
        traces = call.traces = []
        tensors = self.tensors
        for tensor in inputs:
            trace = tensors.trace(tensor)
            if trace is None or not trace.has_history:
                trace = self._outside_graph(call, tensor, trace)
            if trace is not None:
                traces.append(trace)
        call.first = next_sequence_number()
        return call

    def _outside_graph(self, call: Call, tensor: Tensor, trace: Trace | None) -> Trace | None:
        recorder = self.recorder
        stored = self.tensors.find(tensor)
        if stored is not None:
            if stored.lost_origin and trace is stored.trace:
                recorder.emit(_MANY_ORIGINS)
            if stored.gradients:
                trace = recorder.gradients.trace_of(tensor, stored) or trace
            if stored.aliases and tensor is call.inputs[0]:
                recorder.writes.prepare(call, tensor, stored)
        return trace or recorder.cuts.through_python(call.stack)

    def finish(self, call: Call, result: Any) -> None:
        try:
            with unobserved():
                if call.kind.is_special:
                    self.recorder.attributes.after(call, result)
                else:
                    self.record(call, [result] if isinstance(result, Tensor) else tensors_in((result,)))
        except Exception as error:
            self.recorder.fault(error)

    def record(self, call: Call, outputs: list[Tensor]) -> None:
        recorder = self.recorder
        last = next_sequence_number()
        serial = next_serial()
        written = []
        if call.versions and (versions := versions_of(call.inputs)) != call.versions:
            written = recorder.writes.note(call, call.versions, versions, serial)
        op, plain = None, False
        is_own_result = not written or (outputs and outputs[0] is written[0] is written[-1])
        for tensor in outputs if is_own_result else (*outputs, *written):
            if not tensor.requires_grad:
                plain = True
            elif last != call.first and (node := grad_fn_of(tensor)) is not None:
                marks = node.metadata
                if OP not in marks or (marks[OP].stack is None and internals.sequence_number(node) >= call.first):
                    op = marks[OP] = op or self._new_op(call, tensor, last, serial)
                    self.secure(op, tensor, node)
        if op is not None:
            if recorder.deep or self.thread.region or (written and base_of(call.inputs[0]) is not None):
                recorder.saved.note(op, call, outputs, written)
            if call.kind.is_arithmetic:
                recorder.arithmetic.note(op, call)
        if op is None or plain:
            recorder.cuts.note(call, outputs, written, serial)
        if recorder.deep:
            recorder.nan_losses.follow_forward(call, op, outputs or written)

    def secure(self, op: Op, output: Tensor, node: Node) -> None:
        """Add a fuse where the graph is deep, and mark the base of a view, which stands for it later."""
        is_deep = op.last_node - op.oldest > DEEP
        if is_deep and op.earliest_operand // SPAN != op.last_node // SPAN:
            add_fuse(node)
        if (base := base_of(output)) is not None and (node := grad_fn_of(base)) is not None:
            if internals.sequence_number(node) >= op.first:
                node.metadata.setdefault(OP, op)
                if is_deep:
                    add_fuse(node)

    def _new_op(self, call: Call, output: Tensor, last: int, serial: int) -> Op:
        op = Op()
        op.kind = kind = call.kind
        op.stack = call.stack
        op.module = self.thread.module
        op.owner = self.tensors.owner
        op.first = call.first
        fed = frozen = 0
        cuts: tuple[Taint, ...] = ()
        leaves: tuple[Leaf, ...] = ()
        nearest, oldest, earliest = None, call.first, call.first
        for trace in call.traces:  # `combine`, and more, in one loop; `Layers.start_usual` must agree with it
            fed |= trace.fed
            if trace.frozen:
                frozen |= trace.frozen
            leaf = trace.last
            nearest = leaf or nearest
            if trace.cuts:
                cuts = merged_cuts(cuts, trace.cuts)
                if type(trace) is not Op:
                    op.entering = merged_cuts(op.entering, trace.cuts)
            if type(trace) is Op:
                if trace.oldest < oldest:
                    oldest = trace.oldest
                if trace.first < earliest:
                    earliest = trace.first
                continue
            if type(trace) is Leaf:
                leaf = trace
            elif leaf is None or not trace.frozen or trace is not leaf.while_frozen:
                if trace.gradients:
                    self.recorder.gradients.note_use(trace)
                continue
            leaves += (leaf,)
            if leaf.record is None and not leaf.searched:
                self.recorder.parameters.ask_running_module(leaf)
        op.fed, op.last, op.oldest, op.earliest_operand = fed, nearest, oldest, earliest
        op.frozen, op.cuts, op.leaves = frozen, cuts, leaves
        self.complete(op, output, last, serial)
        if kind.is_criterion and call.stack not in self._criteria and not self.thread.backward:
            self._criteria.add(call.stack)
            self.recorder.emit(events.Criterion(events.Operation(call.stack, op.name)))
        return op

    def complete(self, op: Op, output: Tensor, last: int, serial: int) -> None:
        op.last_node = last
        op.serial = self.latest = serial
        if op.leaves:
            for leaf in op.leaves:
                leaf.pending = True
            self.recorder.retention.note_start(op)
        op.scalar = output.numel() == 1
        if op.scalar:
            self.recorder.nan_losses.check_value(op, output)
        op.form = (op.stack, op.module, op.scalar, op.frozen, op.cuts)

    @guarded
    def fail(self, call: Call, error: BaseException) -> None:
        if not call.kind.is_special:
            if self.thread.region:
                self.recorder.saved.note_unfinished(call)
            if isinstance(error, RuntimeError) and torch.is_grad_enabled():
                self.recorder.postmortem.explain_operation(call, error)


for _entry in (Operations.begin, Operations.finish):
    internals.hide_from_compiler(_entry.__code__, callees_too=True)
internals.hide_from_compiler(_directly.__code__, callees_too=False)
