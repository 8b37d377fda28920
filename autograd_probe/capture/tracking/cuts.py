"""Follows values that have no history, and notes the lines at which they lost it."""

from __future__ import annotations

import ast
import copy
from collections.abc import Iterable

import torch
from torch import Tensor

from autograd_probe import events
from autograd_probe.capture.internals import functions
from autograd_probe.capture.internals.functions import Role
from autograd_probe.capture.state.masks import without
from autograd_probe.capture.state.part import Part
from autograd_probe.capture.state.provenance import (
    CutPoint,
    Detached,
    cut_again,
    demoted,
    merged_cuts,
)
from autograd_probe.capture.state.running import RunningOp
from autograd_probe.capture.tracking.collectives import Collectives
from autograd_probe.capture.tracking.derivations import Derivations, are_discrete, later_cut
from autograd_probe.events import Standing
from autograd_probe.source.dataflow import Expressions, way_between
from autograd_probe.source.ingredients import Way
from autograd_probe.source.lines import Origin, Stack, TorchPart
from autograd_probe.source.syntax import expression_at

MOST_ESCAPES = 64
_MANY_ESCAPES = events.Limit(
    f"numbers are traced back only to the latest {MOST_ESCAPES} lines that took one from a tensor"
)
_SOME_FUNCTION = CutPoint("call", None, "", 0)


class Cuts(Part):
    derivations: Derivations
    collectives: Collectives

    def setup(self) -> None:
        # A value escapes when it becomes a Python number or an array. From there, only the source shows its way.
        self._escapes: dict[Stack, Detached] = {}  # the latest value to escape at each line
        self._escapes_into: dict[tuple[Stack, ast.expr | None], list[tuple[Stack, Way]]] = {}
        self._discrete: Expressions = frozenset()  # the calls that made tensors of integers from escaped values

    @property
    def has_escapes(self) -> bool:
        return bool(self._escapes)

    def note(self, call: RunningOp, results: list[Tensor], written: list[Tensor]) -> None:
        """Follow an operation that made or changed tensors without history, or gave a Python value."""
        if call.kind.role is Role.ESCAPE:
            self._escape(call)
            return
        if call.kind.is_collective:
            self.collectives.note(call)
            return
        outputs = [tensor for tensor in _distinct(results, written) if not tensor.requires_grad]
        made = None
        if call.kind.is_factory:
            made = self._from_factory(call, results)
            if results and results[0].requires_grad and not _is_among(results[0], call.inputs):
                leaf = self.tensors.new_leaf(results[0])
                leaf.created = call.stack
                leaf.cuts = made.cuts if made else leaf.cuts
        elif any(tensor.requires_grad for tensor in results):
            if not call.inputs:  # as in `torch.randn(3, requires_grad=True)`
                self.tensors.leaf(results[0]).created = call.stack
            # Of several results, a floating one without history doesn't depend on that input at all. Indices do.
            outputs = [tensor for tensor in outputs if not tensor.is_floating_point()]
            if outputs:
                made = self.derivations.derived(call, outputs)
        else:
            self._add_numbers(call)
            if call.sources or call.kind.torch_name == "data":
                made = self.derivations.derived(call, outputs)
        if outputs and torch.is_inference_mode_enabled():
            made = made or Detached()
            made.stack = call.stack
            made.inference_mode = self.thread.inference_mode
        for tensor in outputs:
            if written and _is_among(tensor, written):
                self.derivations.overwrite(tensor, made, call)
            elif made is not None and (made.cuts or not _is_among(tensor, call.inputs)):
                self.tensors.remember(tensor, made)

    def _from_factory(self, call: RunningOp, outputs: list[Tensor]) -> Detached | None:
        """A factory takes values from its arguments only if it copies them, as `torch.tensor(x)` does."""
        name = call.kind.torch_name
        if name in functions.COPYING_FACTORIES and not call.stack.passes(TorchPart.PRINTING):
            if name in functions.METHODS_THAT_COPY_ONLY_THEIR_ARGUMENT:
                call.inputs = call.inputs[1:]
                call.sources = self.tensors.provenances(call.inputs)
            if call.sources:
                copied = self.derivations.derived(call, outputs, "rewrap")
                return copied.demoted(Standing.MOOT) if are_discrete(outputs) else copied
        if name in functions.FACTORIES_FROM_NUMBERS:
            number = self.through_python(call.stack)
            if number is not None:
                number.stack = call.stack
                number.cuts = cut_again(number.cuts, later_cut(call, "rewrap"))
                if are_discrete(outputs):  # such as the indices that a matcher has found in NumPy
                    self._note_discrete(call.stack)
                    return number.demoted(Standing.MOOT)
                return number
        if not outputs:
            return None
        is_scalar = outputs[0].numel() == 1
        if not is_scalar and name not in functions.ZEROS:
            return None
        literal = Detached()
        literal.stack = call.stack
        literal.is_zero = name in functions.ZEROS
        if is_scalar:
            literal.constant = call.stack
        return literal

    def rewrapped(self, source: Tensor, result: Tensor, stack: Stack, name: str, kind: str = "rewrap") -> None:
        """Follow `nn.Parameter(source)` or a deep copy, whose result is a new leaf or a plain tensor."""
        origin = self.tensors.provenance(source)
        if origin is None or not origin.leaf_mask:
            return
        cut = CutPoint(kind, stack, name, without(origin.leaf_mask, origin.severed_mask), origin.nearest_parameter)
        cuts = origin.cuts
        if kind == "copy":
            cuts = (cut,)
        elif origin.has_history:
            cuts = merged_cuts((cut,), demoted(cuts, Standing.BEHIND))
        else:
            cuts = cut_again(cuts, CutPoint(kind, stack, name, 0))
        if result.requires_grad:
            self.tensors.leaf(result).cuts = cuts
            return
        made = Detached()
        made.stack = stack
        made.leaf_mask = origin.leaf_mask
        made.cuts = cuts
        self.tensors.remember(result, made)

    # Numbers and arrays

    def _escape(self, call: RunningOp) -> None:
        if not call.sources or call.stack.line.origin is Origin.TORCH:  # what torch does with a number is not read
            return
        is_array = call.kind.stem in ("numpy", "array")
        value = self.derivations.derived(call, [], "numpy" if is_array else "number")
        if not value.cuts:
            return
        nearest = value.cuts[0]
        is_on_this_line = nearest.stack is not None and nearest.stack.line.place == call.stack.line.place
        if is_array and nearest.kind in ("detach", "data") and is_on_this_line:  # `x.detach().numpy()` is one cut
            value.cuts = (nearest._replace(kind="numpy"), *value.cuts[1:])
        if nearest.after_backward:  # as for a log or a meter; that graph has done its work
            value.cuts = demoted(value.cuts, Standing.MOOT)
        if call.stack not in self._escapes:
            self._escapes_into.clear()
            if len(self._escapes) >= MOST_ESCAPES:
                del self._escapes[next(iter(self._escapes))]
                self.context.emit(_MANY_ESCAPES)
        elif call.kind.torch_name == "__float__":  # torch.Tensor([...]) reads one after another
            value.combine([value, self._escapes[call.stack]])
        self._escapes[call.stack] = value

    def _note_discrete(self, factory: Stack) -> None:
        """From now on, an escaped value whose way leads through this call only chooses."""
        expression = expression_at(factory.innermost)
        if expression is not None and expression not in self._discrete:
            self._discrete |= {expression}
            self._escapes_into.clear()

    def through_python(self, use: Stack, operand: ast.expr | None = None) -> Detached | None:
        """Return the provenance of the escaped values that, by the source, flow into a call or one of its operands."""
        if not self._escapes:
            return None
        ways = self._escapes_into.get((use, operand))
        if ways is None:
            ways = self._escapes_into[use, operand] = self._ways_into(use, operand)
        if not ways:
            return None
        value = Detached()
        value.stack = ways[0][0]
        value.combine([_arrived(self._escapes[line], way) for line, way in ways])
        return value

    def _ways_into(self, use: Stack, operand: ast.expr | None) -> list[tuple[Stack, Way]]:
        """Return the lines whose escaped values get to the expression, and how. The plainest way comes first."""
        ways = [(line, way_between(line, use, operand, self._discrete)) for line in self._escapes]
        found = [(line, way) for line, way in ways if way is not None]
        return sorted(found, key=lambda each: each[1])

    def _add_numbers(self, call: RunningOp) -> None:
        """Count the numbers among the sources of a call without history, as in `total += float(error)`."""
        if self._escapes and any(isinstance(argument, float) for argument in call.args):
            number = self.through_python(call.stack)
            if number is not None:
                call.sources.append(number)


def _arrived(escaped: Detached, way: Way) -> Detached:
    """Return the provenance of an escaped value after it has come that way through Python."""
    if way is Way.PLAIN:
        return escaped
    arrived = copy.copy(escaped)
    arrived.cuts = cut_again(escaped.cuts, _SOME_FUNCTION)
    if way is Way.CHOICE:
        arrived.cuts = demoted(arrived.cuts, Standing.MOOT)
    return arrived


def _distinct(results: list[Tensor], written: list[Tensor]) -> Iterable[Tensor]:
    """An in-place operation returns the tensor that it wrote to, which must be followed only once."""
    if not written:
        return results
    return {id(tensor): tensor for tensor in (*results, *written)}.values()


def _is_among(tensor: Tensor, others: list[Tensor]) -> bool:
    return any(tensor is other for other in others)
