"""Makes the `Op` of an operation, of a plain layer's call, and of what a custom Function or grad() returns."""

from __future__ import annotations

import weakref
from typing import Any

from torch import Tensor, is_grad_enabled
from torch.nn import Parameter

from autograd_probe import events
from autograd_probe.capture.internals import functions
from autograd_probe.capture.internals.functions import Kind
from autograd_probe.capture.internals.modes import mode_count
from autograd_probe.capture.internals.nodes import (
    ACCUMULATE_GRAD,
    Node,
    grad_fn_of,
    next_sequence_number,
    sequence_number,
)
from autograd_probe.capture.internals.tensors import base_of
from autograd_probe.capture.naming.parameters import Parameters
from autograd_probe.capture.state.deep_graphs import DEEP, SPAN, break_recursion_at
from autograd_probe.capture.state.graph import Graph
from autograd_probe.capture.state.masks import without
from autograd_probe.capture.state.op import OP, Op
from autograd_probe.capture.state.part import Part, guarded
from autograd_probe.capture.state.provenance import (
    CutPoint,
    Detached,
    Leaf,
    Provenance,
    merged_cuts,
    next_serial,
    reachable_from,
)
from autograd_probe.capture.state.running import RunningBackward, RunningOp
from autograd_probe.capture.tracking.finite_values import FiniteValues
from autograd_probe.capture.tracking.gradients import Gradients
from autograd_probe.capture.tracking.summand_values import SummandValues
from autograd_probe.capture.tracking.suspect_losses import suspicion_of
from autograd_probe.source.lines import Stack, TorchPart

MOST_GRAPH_STARTS = 1000  # in one iteration
_GRAD = Kind("grad")


class OpRecords(Part):
    parameters: Parameters
    gradients: Gradients
    values: FiniteValues
    summands: SummandValues

    def setup(self) -> None:
        self._possible_losses: set[Stack] = set()  # the lines that `_note_if_loss` has looked at

    @guarded
    def forget_criteria(self) -> None:
        """Announce each loss function anew, since the sinks drop those of a step that an exception ends."""
        self._possible_losses.clear()

    def new(self, call: RunningOp, output: Tensor, end_node: int, serial: int) -> Op:
        """Return the record of an operation that has just run."""
        op = Op()
        op.kind = call.kind
        op.stack = call.stack
        op.module = self.thread.module_record
        op.registry = self.tensors.token
        op.first_node = oldest_node = oldest_operand = call.first_node
        leaf_mask = frozen_mask = 0
        cuts: tuple[CutPoint, ...] = ()
        leaves: tuple[Leaf, ...] = ()
        nearest = None
        # This is `Provenance.combine` and more, in one loop, for speed. `start_usual_layer` must agree with it.
        for source in call.sources:
            leaf_mask |= source.leaf_mask
            if source.frozen_mask:
                frozen_mask |= source.frozen_mask
            leaf = source.nearest_parameter
            nearest = leaf or nearest
            if source.cuts:
                cuts = merged_cuts(cuts, source.cuts)
                if type(source) is not Op:
                    op.entering_cuts = merged_cuts(op.entering_cuts, source.cuts)
            if type(source) is Op:
                if source.oldest_node < oldest_node:
                    oldest_node = source.oldest_node
                if source.first_node < oldest_operand:
                    oldest_operand = source.first_node
                continue
            if type(source) is Leaf:
                leaf = source
            elif leaf is None or not source.frozen_mask or source is not leaf.while_frozen:  # no frozen parameter
                if type(source) is Detached and source.is_frozen_weight:
                    op.frozen_weights |= source.frozen_mask
                if source.gradients:
                    self.gradients.note_use(source)
                    op.given_gradient = source
                continue
            leaves += (leaf,)
            if leaf.record is None and not leaf.module_was_asked:
                self.parameters.ask_running_module(leaf)
        op.leaf_mask = leaf_mask
        op.nearest_parameter = nearest
        op.oldest_node = oldest_node
        op.oldest_operand = oldest_operand
        op.frozen_mask = frozen_mask
        op.cuts = cuts
        if cuts:
            op.severed_mask = without(leaf_mask, reachable_from(call.sources))
        op.leaves = leaves
        self._complete(op, output, end_node, serial)
        if (op.is_scalar or call.kind.is_criterion) and call.stack not in self._possible_losses:
            self._note_if_loss(op, call)
        return op

    def _note_if_loss(self, op: Op, call: RunningOp) -> None:
        """Tell the sinks of a loss when its line first runs, so that they notice if no backward ever reaches it."""
        if self.thread.backward:
            return
        self._possible_losses.add(call.stack)
        if any(TorchPart.DRY_RUN in line.code.torch_parts for line in call.stack):
            return
        by_hand = not call.kind.is_criterion
        if by_hand and not _reduces_penalties(call):
            return
        suspect = suspicion_of(call) if op.is_scalar or call.kind.torch_name in functions.CRITERIA_OF_LOGITS else None
        if suspect is not None:
            self.context.emit(suspect)
        sources = self.tensors.parameters_in(reachable_from([op]))
        self.context.emit(events.Criterion(events.Operation(call.stack, op.name), sources, by_hand, op.is_scalar))

    def _complete(self, op: Op, output: Tensor, end_node: int, serial: int) -> None:
        context = self.context
        op.end_node = end_node
        op.serial = context.latest_operation = serial
        if op.leaves:
            for leaf in op.leaves:
                leaf.awaits_backward = True
            if len(context.graph_starts) < MOST_GRAPH_STARTS:
                context.graph_starts.append(weakref.ref(op))
        op.is_scalar = output.numel() == 1
        if op.is_scalar:
            self.values.check(op, output)
            self.summands.note(output)
        op.form = (op.stack, op.kind.name, op.module, op.is_scalar, op.frozen_mask, op.cuts)

    def secure(self, op: Op, output: Tensor, node: Node) -> None:
        """Keep a deep graph safe to free, and mark the node of a view's base, which stands for the view later."""
        is_deep = op.end_node - op.oldest_node > DEEP
        if is_deep and op.oldest_operand // SPAN != op.end_node // SPAN:
            break_recursion_at(node)
        base = base_of(output)
        if base is None:
            return
        base_node = grad_fn_of(base)
        if base_node is not None and sequence_number(base_node) >= op.first_node:
            base_node.metadata.setdefault(OP, op)
            if is_deep:
                break_recursion_at(base_node)

    # The usual call of a plain layer has an input with a history, and named parameters that are trained. These two
    # methods are a shortcut to the record that the long way would make for it, and a test holds them to that.

    def start_usual_layer(
        self, kind: Kind, stack: Stack, module: events.Module, arguments: tuple[Any, ...]
    ) -> Op | None:
        """Begin the record before the layer runs, or return None if the call is not a usual one."""
        if type(arguments[0]) is not Tensor or mode_count() or not is_grad_enabled():
            return None
        tensors = self.tensors
        below = tensors.provenance(arguments[0])
        if type(below) is not Op or self.context.is_deep or self.thread.region:
            return None
        op = Op()
        op.kind = kind
        op.stack = stack
        op.module = module
        op.registry = tensors.token
        op.first_node = next_sequence_number()
        if below.first_node > op.first_node:  # it was made by another thread, which has its own numbers
            return None
        op.leaf_mask = below.leaf_mask
        op.nearest_parameter = below.nearest_parameter
        op.oldest_node = below.oldest_node
        op.oldest_operand = below.first_node
        op.frozen_mask = below.frozen_mask
        op.cuts = below.cuts
        op.leaves = ()
        for tensor in arguments[1:]:
            if type(tensor) is Parameter:
                leaf = tensors.provenance(tensor)
                if type(leaf) is not Leaf or leaf.record is None or leaf.cuts or tensor.is_inference():
                    return None
                op.leaf_mask |= leaf.leaf_mask
                op.leaves += (leaf,)
                op.nearest_parameter = leaf
            elif tensor is not None and not self._has_no_provenance(tensor):
                return None
        if below.severed_mask:
            op.severed_mask = without(below.severed_mask, reachable_from(op.leaves))
        return op

    def _has_no_provenance(self, buffer: Any) -> bool:
        if type(buffer) is not Tensor or buffer.requires_grad or buffer.is_inference():
            return False
        return self.tensors.known_storage(buffer) is None

    def finish_usual_layer(self, op: Op, result: Tensor) -> None:
        end_node = next_sequence_number()
        node = grad_fn_of(result)
        if node is not None and node.metadata.setdefault(OP, op) is op:  # dropout may hand its input back
            self._complete(op, result, end_node, next_serial())
            self.secure(op, result, node)

    # Results that depend on more than their call's arguments show

    def note_function(self, op: Op, call: RunningOp, inside: list[Detached], passes_arguments_on: bool) -> None:
        """Add what a custom Function's forward showed: a reentrant checkpoint's parameters are not its arguments."""
        if passes_arguments_on:
            op.passed_on = tuple(map(self.tensors.provenance, call.inputs))
            self.context.has_passing_functions = True
        for source in inside:
            op.leaf_mask |= source.leaf_mask
            op.nearest_parameter = source.nearest_parameter or op.nearest_parameter
        if inside:
            op.severed_mask = 0  # its backward may reach any of them

    def note_grad_results(self, backward: RunningBackward) -> None:
        """Give each result of grad() the provenance of the outputs. Without create_graph=True, the call is a cut."""
        arguments = backward.arguments
        sources = self.tensors.provenances((*arguments.outputs, *arguments.grad_outputs))
        end_node = next_sequence_number()
        for wanted, result in zip(arguments.inputs, backward.results, strict=False):
            if result is None:
                continue
            made: Provenance = Op() if result.requires_grad else Detached()
            made.combine(sources)
            made.stack = backward.stack
            if isinstance(wanted, Tensor) and wanted.is_leaf:
                made.gradients = {backward.event.reading: self.tensors.leaf(wanted).leaf_mask}
            if isinstance(made, Op):
                self._mark_grad_result(made, grad_fn_of(result), backward, end_node)
            elif isinstance(made, Detached):
                if not arguments.create_graph:
                    cut = CutPoint("grad", backward.stack, "grad", made.leaf_mask, made.nearest_parameter)
                    made.cuts = (cut, *made.cuts[:4])
                self.tensors.remember(result, made)

    def _mark_grad_result(self, op: Op, node: Node, backward: RunningBackward, end_node: int) -> None:
        if node is None or OP in node.metadata:
            return
        op.kind = _GRAD
        op.registry = self.tensors.token
        op.first_node = backward.first_node
        op.end_node = end_node
        op.serial = backward.event.serial
        op.form = (backward.stack,)
        node.metadata[OP] = op
        if not all(variable.is_cpu for variable in backward.graph.variables):
            op.end_node = op.first_node  # a device's thread has made the nodes, and its numbers are not known here
            _mark_new_nodes(op, node, backward)


def _mark_new_nodes(op: Op, top: Node, backward: RunningBackward) -> None:
    """Mark all that lies between a result of grad() and the graphs that were there before."""
    given = {grad_fn_of(gradient) for gradient in backward.arguments.grad_outputs if gradient is not None}
    nodes = [top]
    for node in nodes:
        for child, _ in node.next_functions:
            is_old = child is None or child in backward.graph.index or child in given
            if not is_old and type(child) is not ACCUMULATE_GRAD and OP not in child.metadata:
                child.metadata[OP] = op
                nodes.append(child)
    if len(nodes) > DEEP:
        Graph([top])  # Python has now seen these nodes, and walking them makes them safe to free


def _reduces_penalties(call: RunningOp) -> bool:
    """Tell `(value - target).pow(2).mean()`, which looks like a loss, from a statistic such as `value.mean()`."""
    if call.kind.torch_name not in functions.REDUCTIONS:
        return False
    return any(isinstance(source, Op) and source.kind.stem in functions.PENALTIES for source in call.sources)
