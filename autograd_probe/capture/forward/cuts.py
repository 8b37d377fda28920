"""Values without a history, and the lines at which they lost it."""

from __future__ import annotations

import ast
import weakref
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from autograd_probe import events
from autograd_probe.capture import internals
from autograd_probe.capture.forward.functions import Role
from autograd_probe.capture.guard import Part
from autograd_probe.capture.internals import grad_fn_of
from autograd_probe.capture.records import OP, Op, Taint, Trace, combine, merged_cuts, merged_gradients
from autograd_probe.source.dataflow import flows
from autograd_probe.source.lines import Stack

if TYPE_CHECKING:
    from autograd_probe.capture.forward.operations import Call

MOST_ESCAPES = 64
_MANY_ESCAPES = events.Limit(
    f"numbers are traced back only to the latest {MOST_ESCAPES} lines that took one from a tensor"
)
_COPYING = frozenset({"tensor", "as_tensor", "asarray", "new_tensor", "new"})
_FROM_NUMBERS = _COPYING | {"scalar_tensor", "full", "new_full", "full_like"}
_ZEROS = frozenset({"zeros", "zeros_like", "new_zeros"})
_REPLACING = frozenset({"copy_", "zero_", "fill_", "normal_", "uniform_", "_foreach_copy_", "_foreach_zero_"})


class Cuts(Part):
    def setup(self) -> None:
        self._escapes: dict[Stack, Trace] = {}  # the latest value to become a number or an array at each line
        self._sources: dict[tuple[Stack, ast.expr | None], list[Stack]] = {}

    def note(self, call: Call, results: list[Tensor], written: list[Tensor], serial: int) -> None:
        """An operation made or changed tensors that have no history, or gave a Python value."""
        role = call.kind.role
        outputs = [tensor for tensor in (*results, *written) if not tensor.requires_grad]
        if role is Role.FACTORY:
            trace = self._from_factory(call, results)
            if trace and results and results[0].requires_grad and not any(results[0] is t for t in call.inputs):
                self.tensors.new_leaf(results[0]).cuts = trace.cuts
        elif role is Role.ESCAPE:
            self._escape(call)
            return
        elif any(tensor.requires_grad for tensor in results):  # of several results, some don't depend on that input
            outputs = [tensor for tensor in outputs if not tensor.is_floating_point()]
            trace = self.derived(call, outputs) if outputs else None
        elif call.traces or call.kind.name == "data":
            trace = self.derived(call, outputs)
        else:
            trace = None
        if outputs and torch.is_inference_mode_enabled():
            trace = trace or Trace()
            trace.stack, trace.inference = call.stack, self.thread.inference
        if written:
            self.recorder.gradients.note_writes(call, written, serial)
        for tensor in outputs:
            if any(tensor is target for target in written):
                self._overwrite(tensor, trace, call)
            elif trace is not None and (trace.cuts or not any(tensor is given for given in call.inputs)):
                self.tensors.remember(tensor, trace)

    def derived(self, call: Call, outputs: list[Tensor], kind: str = "") -> Trace:
        trace = Trace()
        trace.stack, trace.own_counter = call.stack, call.kind.name == "data"
        trace.weighted = call.kind.role is Role.SCALE
        trace.zero = call.kind.stem == "mul" and any(type(arg) in (int, float) and not arg for arg in call.args)
        if call.kind.role in (Role.SCALE, Role.KEEP) and len(call.traces) == 1 and (made := call.traces[0].stack):
            trace.before_weights = (made, *call.traces[0].before_weights[:2])
        if call.kind.name in ("data", "detach") and call.traces and isinstance(call.traces[0], Op):
            trace.alias_of = weakref.ref(call.traces[0])
        combine(trace, call.traces)
        attached = Trace()
        combine(attached, [source for source in call.traces if source.has_history])
        if attached.fed and not (call.kind.name == "detach" and call.stack.line.file.endswith("checkpoint.py")):
            trace.cuts = merged_cuts((self._taint(call, attached, kind),), trace.cuts)
        for source in call.traces:
            if source.gradients:
                trace.gradients = merged_gradients(trace.gradients, source.gradients)
            if not trace.fed | trace.frozen:
                trace.constant = trace.constant or source.constant
        if trace.gradients and "reduce" in call.kind.name:
            self.recorder.emit(events.ReducedByHand())
        if trace.gradients and not self.recorder.gradients.is_use(call, outputs):
            trace.gradients = None
        return trace

    def _taint(self, call: Call, attached: Trace, kind: str) -> Taint:
        name = call.kind.name
        if not kind and not torch.is_grad_enabled():
            kind, stack = self.thread.grad_off[-1] if self.thread.grad_off else ("grad-mode", None)
            return Taint(kind, stack, name, attached.fed, attached.last, call.stack)
        kind = kind or {"detach": "detach", "detach_": "detach", "data": "data"}.get(name, "discrete")
        many = any(isinstance(argument, (list, tuple)) for argument in call.args)
        taint = Taint(kind, call.stack, name, attached.fed, attached.last, from_many=many)
        source = call.inputs[0]
        if kind == "discrete" or not source.requires_grad or internals.base_of(source) is not None:
            return taint._replace(related=(call.traces[0].stack,)) if kind != "discrete" else taint
        if (node := grad_fn_of(source)) is None:
            return taint
        made = node.metadata.get(OP)
        near = [node, *(child for child, _ in node.next_functions if child is not None)]
        related = tuple(op.stack for each in near[:3] if (op := each.metadata.get(OP)))
        return taint._replace(related=related, spent=bool(made and (made.freed or made.retained)))

    def _overwrite(self, tensor: Tensor, trace: Trace | None, call: Call) -> None:
        stored = self.tensors.stored(tensor) if trace else self.tensors.find(tensor)
        if stored is None or stored.leaves:
            return
        alias = self.tensors.without_history(tensor)
        if trace is not None and alias is not None and alias.alias_of and (op := alias.alias_of()):
            op.cuts = merged_cuts(op.cuts, tuple(taint for taint in trace.cuts if taint.fed & ~op.fed))
            op.form += (op.cuts,)
        replaced = call.kind.name in _REPLACING and tensor.numel() * tensor.element_size() == _size(tensor)
        others = [source for source in call.traces if source is not stored.trace]
        if trace is not None and replaced and len(others) < len(call.traces):
            call.traces = others
            trace = self.derived(call, []) if others else None
        elif trace is not None and stored.trace is not None and not replaced:
            combine(trace, [trace, stored.trace])
        stored.trace = trace
        if stored.aliases:
            stored.aliases = {address: alias for address, alias in stored.aliases.items() if alias.own_counter}

    def _from_factory(self, call: Call, outputs: list[Tensor]) -> Trace | None:
        name, trace = call.kind.name, None
        if name in _COPYING and not call.stack.passes("/torch/_tensor_str.py"):
            if name.startswith("new"):
                call.inputs, call.traces = call.inputs[1:], self.tensors.traces(call.inputs[1:])
            trace = self.derived(call, outputs, "rewrap") if call.traces else None
        if trace is None and name in _FROM_NUMBERS:
            if trace := self.through_python(call.stack):
                trace.stack = call.stack
        if trace is None and outputs and (name in _ZEROS or outputs[0].numel() == 1):
            trace = Trace()
            trace.stack, trace.zero = call.stack, name in _ZEROS
            trace.constant = call.stack if outputs[0].numel() == 1 else None
        return trace

    def _escape(self, call: Call) -> None:
        if not call.traces:
            return
        kind = "numpy" if call.kind.stem in ("numpy", "array") else "number"
        trace = self.derived(call, [], kind)
        if trace.cuts:
            if kind == "numpy" and trace.cuts[0].kind in ("detach", "data") and _same_line(trace.cuts[0].stack, call):
                trace.cuts = (trace.cuts[0]._replace(kind="numpy"), *trace.cuts[1:])
            if call.stack not in self._escapes:
                self._sources.clear()
                if len(self._escapes) >= MOST_ESCAPES:
                    del self._escapes[next(iter(self._escapes))]
                    self.recorder.emit(_MANY_ESCAPES)
            elif call.kind.name == "__float__":  # torch.Tensor([...]) reads one after another
                combine(trace, [trace, self._escapes[call.stack]])
            self._escapes[call.stack] = trace

    def through_python(self, use: Stack, operand: ast.expr | None = None) -> Trace | None:
        """The trace of a value that came by way of numbers or NumPy, where only the source can show that."""
        if not self._escapes:
            return None
        sources = self._sources.get((use, operand))
        if sources is None:
            sources = self._sources[use, operand] = [at for at in self._escapes if flows(at, use, operand)]
        if not sources:
            return None
        trace = Trace()
        trace.stack = sources[0]
        combine(trace, [self._escapes[source] for source in sources])
        return trace

    def rewrapped(self, source: Tensor, result: Tensor, stack: Stack, name: str, kind: str = "rewrap") -> None:
        """`result` is a new leaf or a plain tensor with the value of `source`."""
        origin = self.tensors.trace(source)
        if origin is None or not origin.fed:
            return
        cuts = origin.cuts
        if origin.has_history:
            cuts = merged_cuts((Taint(kind, stack, name, origin.fed, origin.last),), cuts)
        if kind == "copy":
            cuts = (Taint(kind, stack, name, origin.fed, origin.last),)
        if result.requires_grad:
            self.tensors.leaf(result).cuts = cuts
        else:
            trace = Trace()
            trace.stack, trace.fed, trace.cuts = stack, origin.fed, cuts
            self.tensors.remember(result, trace)

    def described(self, taint: Taint) -> events.Cut:
        sources = self.recorder.parameters.in_mask(taint.fed)
        return events.Cut(taint.kind, taint.stack, taint.operation, sources, taint.at, taint.from_many)


def _same_line(stack: Stack | None, call: Call) -> bool:
    return stack is not None and stack.line.place == call.stack.line.place


def _size(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes()
