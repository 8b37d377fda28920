"""Walks down from a tensor to the operations that made it, into compiled graphs and out of them."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from autograd_probe import events
from autograd_probe.capture.internals.derivatives import derivative_name
from autograd_probe.capture.internals.nodes import Node, safe_grad_fn_of
from autograd_probe.capture.internals.traces import Step
from autograd_probe.capture.state.compiled_graphs import CALL, CompiledCall
from autograd_probe.capture.state.op import OP, Op


class Maker(NamedTuple):
    """A node, or one step of the compiled graph that the node stands for."""

    node: Node
    call: CompiledCall | None = None
    value: int = 0  # that the step makes

    @property
    def step(self) -> Step | None:
        return self.call.inside.trace.values[self.value] if self.call else None

    @property
    def name(self) -> str:
        """Its name in the tables of `internals/derivatives.py`."""
        return self.step.derivative if self.step else derivative_name(self.node)

    def operands(self) -> list[Maker | None]:
        """Return the maker of each operand. An argument of the graph that has no history has none."""
        if self.call is None or self.step is None:
            return [maker_at(*edge) for edge in self.node.next_functions]
        return [maker_inside(self.node, self.call, value) for value in self.step.operands]

    def described(self) -> events.Operation | None:
        op: Op | None = self.node.metadata.get(OP)
        whole = op.described() if op else None
        if whole is None or self.call is None or self.step is None:
            return whole
        stack = self.call.inside.stack_of(self.value, self.call.inputs.caller)
        return events.Operation(stack, self.step.kind.name, whole.module, whole.serial)


def maker_of(tensor: Tensor) -> Maker | None:
    node = safe_grad_fn_of(tensor)
    return maker_at(node, tensor.output_nr) if node is not None else None


def maker_at(node: Node, result: int) -> Maker | None:
    if node is None:
        return None
    call: CompiledCall | None = node.metadata.get(CALL)
    value = None if call is None or call.inside.is_outline else call.inside.results[result]
    if call is None or value is None:
        return Maker(node)
    return maker_inside(node, call, value)


def maker_inside(node: Node, call: CompiledCall, value: int) -> Maker | None:
    if value >= len(call.inside.trace.arguments):
        return Maker(node, call, value)
    if value not in call.inputs.edges:
        return None
    return maker_at(*node.next_functions[call.inputs.edges.index(value)])


def first_user(node: Node, below: Node) -> Maker:
    """Return the first step of a compiled graph to take a result of the node below. Any other node is its own."""
    call: CompiledCall | None = node.metadata.get(CALL)
    if call is None or call.inside.is_outline:
        return Maker(node)
    edges = zip(call.inputs.edges, node.next_functions, strict=True)
    taken = {position for position, (child, _) in edges if child is below}
    for value, step in enumerate(call.inside.trace.values):
        if step.has_history and not taken.isdisjoint(step.operands):
            return Maker(node, call, value)
    return Maker(node)
