"""Puts a hook on every node of one backward, to learn which of its edges carry nothing but zeros."""

from __future__ import annotations

import functools
import weakref

import torch
from torch import Tensor

from autograd_probe import events
from autograd_probe.capture.checks.zero_origins import Edge, Trace, Visit
from autograd_probe.capture.internals.compilers import hide_from_compiler
from autograd_probe.capture.internals.tensors import no_torch_function
from autograd_probe.capture.internals.zero_slopes import name_by_slope, normalises_one_element
from autograd_probe.capture.state.graph import behind_passing
from autograd_probe.capture.state.part import Part
from autograd_probe.capture.state.readout import Magnitude, Readout
from autograd_probe.capture.state.running import RunningBackward

Grads = tuple[Tensor | None, ...]


class ZeroTraces(Part):
    readout: Readout

    def setup(self) -> None:
        self._running: weakref.WeakKeyDictionary[events.Backward, Trace] = weakref.WeakKeyDictionary()

    def start(self, backward: RunningBackward) -> None:
        graph = backward.graph
        leaves = {number: leaf.record for number, leaf in zip(graph.accumulators, backward.leaves, strict=True)}
        trace = self._running[backward.event] = Trace(graph.order, graph.children, backward.plan.masks, leaves)
        if backward.outer is not None and self.is_inside_one(backward):
            self._running[backward.outer.event].nested[backward.outer.running_node()] = trace
        # The hooks are removed when the backward ends, so they may refer to it.
        backward.node_hooks += [
            graph.nodes[number].register_hook(functools.partial(self._hook, backward, trace, number))
            for number in backward.plan.executed
        ]

    def is_inside_one(self, backward: RunningBackward) -> bool:
        """Tell whether a backward that is being traced has started this one."""
        return backward.outer is not None and backward.outer.is_read and backward.outer.event in self._running

    def finish(self, backward: RunningBackward) -> Trace | None:
        """Return the trace of a backward that has ended, unless it has none or is a part of another."""
        trace = self._running.pop(backward.event, None)
        if backward.has_failed or self.is_inside_one(backward):
            return None
        return trace

    def _hook(self, backward: RunningBackward, trace: Trace, number: int, went: Grads, came: Grads) -> None:
        try:
            with no_torch_function():
                trace.visits[number] = self._visit(backward, number, went, came)
        except Exception as error:
            self.context.fault(error)

    def _visit(self, backward: RunningBackward, number: int, went: Grads, came: Grads) -> Visit:
        graph = backward.graph
        node, op, name = graph.nodes[number], graph.ops[number], graph.name_of(number)
        edges = []
        for position, ((child, output_number), grad) in enumerate(zip(node.next_functions, went, strict=False)):
            if child not in graph.index:
                child = behind_passing(child, output_number)
            if grad is not None and child in graph.index:
                edges.append(Edge(position, graph.index[child], self._largest(grad)))
        given = [grad for grad in came if grad is not None]
        shapes = [None if grad is None or grad.is_nested else tuple(grad.shape) for grad in went]
        floats = [grad.dtype for grad in given if grad.is_floating_point()]
        return Visit(
            name_by_slope(node, name),
            op.described() if op else None,
            incoming=list(map(self._largest, given)),
            edges=edges,
            shape=next((shape for shape in shapes if shape is not None), ()),
            smallest=max((torch.finfo(dtype).smallest_normal for dtype in floats), default=0.0),
            is_single=normalises_one_element(node, name, shapes),
            is_dropout=op is not None and op.kind.torch_name == "dropout",
        )

    def _largest(self, grad: Tensor) -> Magnitude:
        if not grad.numel():
            return Magnitude(0.0)
        return self.readout.magnitude_in_passing(grad)


hide_from_compiler(ZeroTraces._hook.__code__, callees_too=True)
