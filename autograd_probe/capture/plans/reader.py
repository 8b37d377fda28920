"""Reads what a backward is about to do: walks its graph, has its leaves named, and finds its plan."""

from __future__ import annotations

import weakref

from autograd_probe import events
from autograd_probe.capture.internals.tensors import has_gradient_hooks
from autograd_probe.capture.naming.optimizers import Optimizers
from autograd_probe.capture.naming.parameters import Parameters
from autograd_probe.capture.plans.cache import PlanCache
from autograd_probe.capture.plans.expansion import note_uses
from autograd_probe.capture.state.graph import Graph, behind_passing, node_of
from autograd_probe.capture.state.op import BackwardMark
from autograd_probe.capture.state.part import Part
from autograd_probe.capture.state.plan import Plan
from autograd_probe.capture.state.provenance import next_serial
from autograd_probe.capture.state.running import RunningBackward
from autograd_probe.capture.tracking.compiled_calls import CompiledCalls
from autograd_probe.capture.tracking.gradients import Gradients


class GraphReader(Part):
    parameters: Parameters
    optimizers: Optimizers
    gradients: Gradients
    plans: PlanCache
    compiled: CompiledCalls

    def setup(self) -> None:
        self._had_hooks_before_block: weakref.WeakKeyDictionary[Plan, bool] = weakref.WeakKeyDictionary()

    def read(self, backward: RunningBackward) -> None:
        """Set the backward's graph, leaves, plan and mark. It stays unread if torch is about to refuse the call."""
        arguments = backward.arguments
        roots = [node_of(output) for output in arguments.outputs]
        targets = [node_of(tensor) for tensor in arguments.inputs]
        if not roots or any(node is None for node in (*roots, *targets)):
            return
        skips_passing = self.context.has_passing_functions
        if skips_passing:
            pairs = zip(roots, arguments.outputs, strict=True)
            roots = [behind_passing(node, output.output_nr) or node for node, output in pairs]
        graph = backward.graph = Graph(roots, skips_passing)
        backward.leaves = self.tensors.leaves_of(graph.variables)
        self._name_leaves(backward)
        target_numbers = None
        if targets:
            target_numbers = [graph.index[node] for node in targets if node in graph.index]
        backward.plan = self._plan(backward, target_numbers)
        backward.mark = BackwardMark(self._event(backward), backward.plan.first_use)
        backward.is_read = True

    def _plan(self, backward: RunningBackward, targets: list[int] | None) -> Plan:
        """Only a program with compiled graphs pays for noting which of their results are used."""
        if not self.compiled.has_any:
            plan = self.plans.plan_for(backward, targets)
            if not plan.has_compiled:
                return plan
            self.compiled.has_any = True
        self.compiled.label_results(backward.stack)
        note_uses(backward.graph, backward.arguments.outputs)
        return self.plans.plan_for(backward, targets)

    def _name_leaves(self, backward: RunningBackward) -> None:
        """In a nested backward, a leaf that is no parameter is only a checkpoint's copy of its input."""
        unnamed = [
            variable
            for variable, leaf in zip(backward.graph.variables, backward.leaves, strict=True)
            if leaf.record is None and (leaf.is_parameter or backward.outer is None)
        ]
        if unnamed:
            self.parameters.of(unnamed)
        self.parameters.settle()
        self.optimizers.introduce_new()

    def _event(self, backward: RunningBackward) -> events.Backward:
        arguments, flow = backward.arguments, backward.plan.flow
        outer = None
        if backward.outer is not None and backward.outer.is_read:
            outer = backward.outer.event
        else:
            for gradient in arguments.grad_outputs:
                if gradient is not None:
                    self.gradients.use(gradient)
        serial = next_serial()
        reading = events.Reading(None, flow, serial)
        if arguments.accumulate_grad:
            reading.stack = backward.stack
            if outer is None:
                self.gradients.begin_reading(reading)
        is_observed = self._is_observed(backward)
        return events.Backward(
            backward.stack, serial, flow, arguments.accumulate_grad, arguments.retain_graph, reading, is_observed, outer
        )

    def _is_observed(self, backward: RunningBackward) -> bool:
        """Whether a hook or `retain_grad` sees some of its gradients."""
        graph = backward.graph
        if self.context.has_gradient_observers:
            return any(op.observers for op in graph.distinct_ops) or any(map(has_gradient_hooks, graph.variables))
        if backward.plan not in self._had_hooks_before_block:
            self._had_hooks_before_block[backward.plan] = any(map(has_gradient_hooks, graph.variables))
        return self._had_hooks_before_block[backward.plan]
