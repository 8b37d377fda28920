"""Notes what the split into terms needs to know about a sum, a product or an assignment, and the graph won't tell."""

from __future__ import annotations

import ast
import collections
from numbers import Integral, Real

from torch import Tensor

from autograd_probe.capture.internals.derivatives import RESHAPES
from autograd_probe.capture.internals.functions import Role
from autograd_probe.capture.internals.tensors import base_of, unnoticed
from autograd_probe.capture.state.numbers import contiguous_copy
from autograd_probe.capture.state.op import Arithmetic, Op
from autograd_probe.capture.state.part import Part
from autograd_probe.capture.state.provenance import Detached, Provenance
from autograd_probe.capture.state.running import RunningOp
from autograd_probe.capture.tracking.cuts import Cuts
from autograd_probe.capture.tracking.finite_values import FiniteValues
from autograd_probe.capture.tracking.labels import key_of_number, label_terms, needs_label
from autograd_probe.capture.tracking.summand_values import SummandValues
from autograd_probe.capture.tracking.suspect_losses import all_pairs_in
from autograd_probe.events import Standing
from autograd_probe.source.dataflow import flows
from autograd_probe.source.holders import HolderKind, holders_of
from autograd_probe.source.lines import Stack
from autograd_probe.source.syntax import brief, expression_at

SEARCHES_IN_VAIN = 3  # after which a line's containers are no longer searched for labels
LONGEST_NAME = 48


class ArithmeticNotes(Part):
    cuts: Cuts
    values: FiniteValues
    summands: SummandValues

    def setup(self) -> None:
        self._searches_in_vain: collections.Counter[Stack] = collections.Counter()

    def note(self, op: Op, call: RunningOp) -> None:
        kind = call.kind
        target = call.inputs[0]
        facts = op.arithmetic
        if kind.is_inplace or kind.role is Role.ASSIGN:
            facts = _with_slot(facts, call, target)
        if kind.role is Role.SCALE:
            facts = _with_factor(facts, call, target)
            if self.cuts.has_escapes and len(call.inputs) == 1:
                self._note_escaped_factor(op, call)
            if kind.stem == "mul" and target.dim() <= 2:
                facts = _with_all_pairs(facts, call)
            if op.is_scalar and call.stack.line.function == "<genexpr>":  # it is suspended by the time of the sum
                if any(isinstance(source, Op) and needs_label(source, call.stack) for source in call.sources):
                    self._seek_labels(call)
        elif target.dim() <= 1 or (kind.stem in _SUBTRACTED and target.shape[1:] == (1,)):  # or a column
            detached = self._note_summands(call)
            if detached:
                facts = facts._replace(detached_summands=detached)
            if kind.stem in _SUBTRACTED:
                facts = _with_all_pairs(facts, call)
        if facts is op.arithmetic:
            return
        op.arithmetic = facts
        detached_lines = [(summand.stack, summand.cuts) for summand, _ in facts.detached_summands]
        op.extend_form(facts.times_zero, facts.times_negative, facts.is_reciprocal, facts.slot, detached_lines)

    def _note_summands(self, call: RunningOp) -> tuple[tuple[Detached, bool], ...]:
        """Have the summands labelled and checked, and return those that lost their history."""
        role = call.kind.role
        if role is Role.SUM:
            summands = call.args[:2]
        elif role is Role.ASSIGN:
            summands = tuple(call.inputs[1:])
        else:
            summands = tuple(call.inputs)
        detached: tuple[tuple[Detached, bool], ...] = ()
        lacks_label = False
        for position, summand in enumerate(summands):
            source = self._provenance_of_summand(call, summand)
            if isinstance(source, Op):
                lacks_label |= needs_label(source, call.stack) and source.stack is not call.stack
                self.summands.note(summand)
                if not source.is_scalar:
                    self.values.check(source, summand)
            elif isinstance(source, Detached) and source.cuts and not source.is_zero:
                detached += ((source, position == _SUBTRACTED.get(call.kind.stem)),)
        if lacks_label:
            self._seek_labels(call)
        return detached

    def _note_escaped_factor(self, op: Op, call: RunningOp) -> None:
        """A factor that came by way of `item()` is cut, most likely on purpose, as a criterion's weights are."""
        if float not in map(type, call.args) or self.cuts.through_python(call.stack) is None:
            return
        located = expression_at(call.stack.innermost)
        if located is None:
            return
        operands = _operands_of_product(located[1])
        traced = [(operand, self.cuts.through_python(call.stack, operand)) for operand in operands]
        numbers = [(operand, number) for operand, number in traced if number is not None]
        for _, number in _beside_the_tensor(numbers, call):
            op.add_number(number.demoted(Standing.TARGET))

    def _seek_labels(self, call: RunningOp) -> None:
        if self._searches_in_vain[call.stack] < SEARCHES_IN_VAIN:
            self._searches_in_vain[call.stack] += 1
            if label_terms(call.frame, call.stack):
                self._searches_in_vain[call.stack] = 0

    def _provenance_of_summand(self, call: RunningOp, summand: object) -> Provenance | None:
        if isinstance(summand, Tensor):
            return self.tensors.provenance(summand) or self.summand_through_python(call, summand)
        if isinstance(summand, Real) and not isinstance(summand, Integral) and summand:  # NumPy has its own floats
            return self.summand_through_python(call, summand)
        return None

    def summand_through_python(self, call: RunningOp, summand: object) -> Detached | None:
        """Return the provenance of a summand that came by way of `item()` or NumPy, as the source shows it."""
        stack = call.stack
        if call.kind.role is not Role.SUM or self.cuts.through_python(stack) is None:
            return None
        located = expression_at(stack.innermost)
        if located is None:
            return None
        tree, expression = located
        # Python may have swapped the operands, so take the one that is a number by the source, if just one is.
        traced = [(operand, self.cuts.through_python(stack, operand)) for operand in _operands_of_sum(expression)]
        numbers = [(operand, number) for operand, number in traced if number is not None]
        if len(numbers) == 2:  # an escaped value also went into the tensor, as a weight or an index
            numbers = _beside_the_tensor(numbers, call)
        if len(numbers) != 1:
            return None
        operand, number = numbers[0]
        if _is_in_running_sum(number, call):
            return None
        number.is_weighted = isinstance(operand, ast.BinOp)
        names = [node for node in ast.walk(operand) if isinstance(node, ast.Name)]
        carriers = [name.id for name in names if self.cuts.through_python(stack, name)]
        if len(carriers) == 1 and not isinstance(operand, ast.Call):
            number.variable = carriers[0]
        elif number.stack and not _has_name_for(stack, number.stack):
            number.variable = brief(tree.text(operand), LONGEST_NAME)
        key = key_of_number(summand, operand, call.frame)
        if key and _was_stored_under_other_keys(number, key):
            return None
        number.variable = key or number.variable
        return number


_SUBTRACTED = {"sub": 1, "subtract": 1, "rsub": 0}  # which argument is


def _has_name_for(adder: Stack, escape: Stack) -> bool:
    """What escaped inside a function is only an ingredient of the summand, unless the function returns it."""
    holders = holders_of(escape)
    return any(holder.kind is HolderKind.FUNCTION or holder.depth < len(adder.levels) for holder in holders)


def _with_all_pairs(facts: Arithmetic, call: RunningOp) -> Arithmetic:
    pairs = all_pairs_in(call.inputs[0], call.inputs[1], RESHAPES) if len(call.inputs) == 2 else None
    return facts._replace(all_pairs=pairs) if pairs else facts


def _with_slot(facts: Arithmetic, call: RunningOp, target: Tensor) -> Arithmetic:
    """Add which element of a vector `v[i] = ...` or `v[i] += ...` wrote to."""
    if call.kind.role is Role.ASSIGN:
        index, value = call.args[1:]
        if type(index) is not int or target.dim() != 1:
            return facts
        is_itself = isinstance(value, Tensor) and base_of(value) is target
        return facts._replace(slot=index % len(target), assigns_to_itself=is_itself)
    vector = base_of(target)
    if vector is None or vector.dim() != 1 or target.numel() != 1:
        return facts
    offset = int(target.storage_offset() - vector.storage_offset())
    return facts._replace(slot=offset // max(vector.stride(0), 1))


def _with_factor(facts: Arithmetic, call: RunningOp, first: Tensor) -> Arithmetic:
    """Add what the constant factor or divisor does."""
    is_product = call.kind.stem in ("mul", "multiply")
    times_zero = times_negative = False
    for factor in call.args:
        if type(factor) is not Tensor or not factor.requires_grad:
            times_zero |= is_product and _is_zero(factor)
            times_negative |= type(factor) in (int, float) and factor < 0
    is_reciprocal = not is_product and not first.requires_grad
    if times_zero or times_negative or is_reciprocal:
        return facts._replace(times_zero=times_zero, times_negative=times_negative, is_reciprocal=is_reciprocal)
    return facts


def _is_zero(factor: object) -> bool:
    if type(factor) is Tensor and factor.dim() == 0 and factor.is_cpu:
        with unnoticed():
            value = contiguous_copy(factor)
            return value is not None and value.item() == 0
    return isinstance(factor, (int, float)) and factor == 0


def _operands_of_sum(expression: ast.AST) -> list[ast.expr]:
    match expression:
        case ast.BinOp(left=ast.Constant()) | ast.BinOp(right=ast.Constant()):  # the other operand is the tensor
            return []
        case ast.BinOp(left=left, right=right):
            return [left, right]
        case ast.AugAssign(value=value) | ast.Call(func=ast.Name(id="sum"), args=[value, *_]):
            return [value]
    return []


def _operands_of_product(expression: ast.AST) -> list[ast.expr]:
    """Return those that may be the number. Beside a literal, the other operand is the tensor."""
    match expression:
        case ast.BinOp(left=ast.Constant()) | ast.BinOp(right=ast.Constant()):
            return []
        case ast.BinOp(left=left, right=right):
            return [left, right]
        case ast.AugAssign(value=value):
            return [value]
    return []


def _beside_the_tensor(operands: list[tuple[ast.expr, Detached]], call: RunningOp) -> list[tuple[ast.expr, Detached]]:
    """Keep the operands that have passed a real cut, and that the source doesn't show to be the one with a history."""
    makers = [source.stack for source in call.sources if isinstance(source, Op) and source.stack]
    others = [each for each in operands if not any(flows(maker, call.stack, each[0]) for maker in makers)]
    if len(others) != 1:
        return []
    _, number = others[0]
    return others if any(cut.standing is not Standing.MOOT for cut in number.cuts) else []


def _was_stored_under_other_keys(number: Detached, key: str) -> bool:
    """Whether the summand is another entry of the dict than those that came from tensors, such as a constant."""
    lines = [cut.stack for cut in number.cuts if cut.kind in ("number", "numpy") and cut.stack]
    if not lines and number.stack:
        lines = [number.stack]
    keys = [{holder.name for holder in holders_of(line) if holder.kind is HolderKind.KEY} for line in lines]
    return all(stored and key not in stored for stored in keys)


def _is_in_running_sum(number: Detached, call: RunningOp) -> bool:
    """A running sum that already holds the number would otherwise seem to add it again at each later line."""
    earlier_sums = [source for source in call.sources if isinstance(source, Op) and source.stack is not call.stack]
    return any(cut.stack is number.cuts[0].stack for source in earlier_sums for cut in source.cuts)
