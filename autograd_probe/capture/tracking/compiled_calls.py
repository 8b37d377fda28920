"""Gives each result of a compiled graph its own provenance, though autograd has one node for them all."""

from __future__ import annotations

import collections
import copy
import sys
import weakref
from collections.abc import Iterable, Iterator, Sequence
from types import FrameType
from typing import NamedTuple

from torch import Tensor

from autograd_probe import events
from autograd_probe.capture.internals import functions
from autograd_probe.capture.internals.compiled_functions import tensor_of_result, undetached
from autograd_probe.capture.internals.nodes import Node, grad_fn_of
from autograd_probe.capture.naming.parameters import Parameters
from autograd_probe.capture.state.compiled_graphs import CALL, CallInputs, CompiledCall, Inside, traced_inside
from autograd_probe.capture.state.makers import Maker
from autograd_probe.capture.state.masks import union
from autograd_probe.capture.state.op import OP, Op
from autograd_probe.capture.state.part import Part
from autograd_probe.capture.state.provenance import Detached, Leaf, Provenance, reachable_from
from autograd_probe.capture.state.running import RunningOp
from autograd_probe.capture.tracking.arithmetic import SEARCHES_IN_VAIN, ArithmeticNotes
from autograd_probe.capture.tracking.compiled_values import Evaluation
from autograd_probe.capture.tracking.finite_values import FiniteValues
from autograd_probe.capture.tracking.labels import label_terms
from autograd_probe.capture.tracking.summand_values import SummandValues
from autograd_probe.capture.tracking.suspect_losses import suspicion_inside
from autograd_probe.source.lines import Stack

MOST_INPUTS = 1024  # for each graph; all the layers of a model may share one


class Evaluated(NamedTuple):
    inputs: CallInputs
    results: list[Provenance | None]
    new_criteria: Sequence[int] = ()  # the values that may be losses, the first time only


class CompiledCalls(Part):
    values: FiniteValues
    summands: SummandValues
    parameters: Parameters
    arithmetic: ArithmeticNotes

    def setup(self) -> None:
        self.has_any = False  # a compiled graph has run, or a backward has met one
        self.functions_applied = 0
        self._evaluated: weakref.WeakKeyDictionary[Inside, collections.OrderedDict[object, Evaluated]]
        self._evaluated = weakref.WeakKeyDictionary()
        self._has_unlabelled_results = False  # since the latest backward
        self._searches_in_vain: collections.Counter[Stack] = collections.Counter()

    def note(self, function: type, call: RunningOp, node: Node, results: Sequence[object]) -> None:
        """The Function has been recorded as one operation, whose node this is."""
        self.has_any = True
        self.functions_applied += 1
        self.thread.compiled_node = call.first_node
        inside = traced_inside(function, call.frame)
        if inside is None:
            return
        provenance_of = self.tensors.provenance
        arguments = call.args
        if not all(arguments[position].requires_grad for position in inside.with_history):
            arguments = undetached(arguments, call.frame)
        sources = [provenance_of(each) if isinstance(each, Tensor) else None for each in arguments]
        edges = (position for position, each in enumerate(call.args) if isinstance(each, Tensor))
        inputs, provenances, criteria = self._evaluate(inside, call.stack, sources, edges)
        whole: Op = node.metadata[OP]
        tensors = list(map(tensor_of_result, results))
        own = [self._note_result(whole, node, *each) for each in zip(tensors, provenances, strict=True)]
        whole.give_results_their_own(own)
        self._has_unlabelled_results |= _count_unlabelled(own) > 1
        if _count_unlabelled(sources) > 1:
            self._seek_labels(call.frame, call.stack)
        others = [(at, each) for at, each in enumerate(call.args) if not isinstance(sources[at], Leaf)]
        storages = _storages([*others, *zip(inside.results, tensors, strict=True)])
        node.metadata[CALL] = CompiledCall(inside, inputs, storages)
        for value in criteria:
            suspect = suspicion_inside(Maker(node, node.metadata[CALL], value))
            if suspect is not None:
                self.context.emit(suspect)

    def evaluate_without_function(
        self, inside: Inside, caller: Stack, sources: list[Provenance | None]
    ) -> list[Provenance | None]:
        """Return the provenance of each result of a graph that has no backward."""
        _, grad_off = self.thread.grad_off[-1] if self.thread.grad_off else (None, None)
        return self._evaluate(inside, caller, sources, (), grad_off).results

    def label_results(self, backward: Stack) -> None:
        """A graph may return the terms that it has summed, and by now the program has put them under their keys."""
        if self._has_unlabelled_results:
            self._has_unlabelled_results = False
            self._seek_labels(None, backward)

    def _seek_labels(self, frame: FrameType | None, stack: Stack) -> None:
        if self._searches_in_vain[stack] < SEARCHES_IN_VAIN:
            self._searches_in_vain[stack] += 1
            if label_terms(frame, stack):
                self._searches_in_vain[stack] = 0

    def _announce_losses(self, inside: Inside, values: list[Provenance | None]) -> list[int]:
        """Tell the sinks of each criterion, so that they notice if no backward reaches it. Return the likely losses."""
        steps = inside.trace.values
        criteria = []
        for value, (step, op) in enumerate(zip(steps, values, strict=True)):
            if not isinstance(op, Op) or op.stack is None or not step.operands:
                continue
            is_reduction = op.is_scalar and step.kind.torch_name in functions.REDUCTIONS
            by_hand = is_reduction and steps[step.operands[0]].kind.stem in functions.PENALTIES
            if by_hand or step.kind.is_criterion:
                self.parameters.name_all_in(op.leaf_mask)
                sources = self.tensors.parameters_in(reachable_from([op]))
                self.context.emit(events.Criterion(events.Operation(op.stack, op.name), sources, by_hand, op.is_scalar))
                if op.is_scalar or step.kind.torch_name in functions.CRITERIA_OF_LOGITS:
                    criteria.append(value)
        return criteria

    def _numbers_added(self, inside: Inside, values: list[Provenance | None]) -> Iterator[tuple[int, Detached]]:
        """An `item()` breaks the graph, and its number enters the next one as a constant or as a new tensor."""
        if not self.arithmetic.cuts.has_escapes:
            return
        for value, (step, op) in enumerate(zip(inside.trace.values, values, strict=True)):
            if step.kind.role is not functions.Role.SUM or not isinstance(op, Op) or not op.is_scalar or not op.stack:
                continue
            sources = list(filter(None, map(values.__getitem__, step.operands)))
            if len(sources) == 1:
                call = RunningOp(step.kind, op.stack, sys._getframe(), ())
                call.sources = sources
                number = self.arithmetic.summand_through_python(call, None)
                if number is not None:
                    yield value, number

    def _evaluate(
        self,
        inside: Inside,
        caller: Stack,
        sources: list[Provenance | None],
        edges: Iterable[int],
        grad_off: Stack | None = None,
    ) -> Evaluated:
        known = self._evaluated.setdefault(inside, collections.OrderedDict())
        key = (caller, grad_off, *map(_form_of, sources))
        found = known.get(key)
        if found is not None:
            return found
        frozen = union(source.frozen_mask for source in sources if source)
        self.parameters.name_all_in(frozen)  # uncompiled, the calls of their modules would have named them
        lasting = tuple(each.provenance_only() if isinstance(each, Op) else each for each in sources)
        inputs = CallInputs(caller, lasting, tuple(edges), grad_off, {})
        values = Evaluation(inside, inputs, self.tensors.token).values
        inputs.numbers.update(self._numbers_added(inside, values))
        if inputs.numbers:
            values = Evaluation(inside, inputs, self.tensors.token).values
        criteria = self._announce_losses(inside, values) if self.thread.backward is None else []
        results = [None if value is None else values[value] for value in inside.results]
        if not any(source and source.gradients for source in sources):  # those are new after each backward
            known[key] = Evaluated(inputs, results)
        if len(known) > MOST_INPUTS:
            known.popitem(last=False)
        return Evaluated(inputs, results, criteria)

    def _note_result(self, whole: Op, node: Node, tensor: object, provenance: Provenance | None) -> Op | None:
        if not isinstance(tensor, Tensor):
            return None
        if isinstance(provenance, Detached) and not tensor.requires_grad:
            self.tensors.remember(tensor, copy.copy(provenance))
        if not isinstance(provenance, Op) or grad_fn_of(tensor) is not node:
            return None
        op = provenance.as_result_of(whole, is_scalar=tensor.numel() == 1)
        if op.is_scalar:
            self.values.check(op, tensor)
            self.summands.note(tensor)
        return op


def _count_unlabelled(values: Sequence[Provenance | None]) -> int:
    return sum(type(value) is Op and value.is_scalar and value.label is None for value in values)


def _form_of(source: Provenance | None) -> object:
    """Return something that is equal for sources that give all values the same provenance."""
    if source is None:
        return None
    if type(source) is Leaf:
        return source, source.cuts
    masks = source.leaf_mask, source.severed_mask, source.frozen_mask
    return source.has_history, source.stack, masks, source.cuts, bool(source.gradients)


def _storages(values: list[tuple[int | None, object]]) -> dict[int, int]:
    plain = [(value, tensor) for value, tensor in values if type(tensor) is Tensor and not tensor.is_sparse]
    return {id(tensor.untyped_storage()): value for value, tensor in plain if value is not None}
