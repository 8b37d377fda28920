"""Finds the write in place that kept torch.compile from building a graph's backward.

Dynamo has traced the forward on fake tensors, whose autograd graph is spoiled just as the real one would have been.
"""

from __future__ import annotations

import traceback
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, fx

from autograd_probe.capture.internals import nodes
from autograd_probe.capture.internals.code import is_class
from autograd_probe.capture.internals.compiled_functions import Unreadable, reading
from autograd_probe.capture.internals.errors import Modification, modification_in
from autograd_probe.capture.internals.fake_tensors import memory_of
from autograd_probe.capture.internals.nodes import Node
from autograd_probe.capture.internals.traced_graphs import read_trace
from autograd_probe.capture.internals.traces import Trace
from autograd_probe.interrupts import let_interrupt_pass


class SpoiledTrace(NamedTuple):
    trace: Trace
    saver: int  # the value of the step that saved the tensor
    write: int  # and of the one that changed it
    slot: str
    modification: Modification


def is_from_backend(error: BaseException) -> bool:
    """Whether it is Dynamo's report of an exception in its backend."""
    return is_class(type(error), "torch._dynamo.exc", "BackendCompilerFailed")


@reading()
def spoiled_trace(error: BaseException) -> SpoiledTrace | None:
    """Return None unless the backend met a saved tensor that had been changed."""
    inner = getattr(error, "inner_exception", None)
    reported = modification_in(str(inner))
    if not isinstance(inner, RuntimeError) or reported is None:
        return None
    graph = _graph_given_to_backend(inner)
    trace = read_trace(graph, len(graph.graph.find_nodes(op="placeholder")))
    for node in sorted(_nodes_below_outputs(graph), key=nodes.sequence_number, reverse=True):  # as the engine would
        for slot, tensor, modification in _spoiled_in(node):
            memory = memory_of(tensor)
            writes = [at for at, step in enumerate(trace.values) if step.is_write and trace.memory[at] == memory]
            write = writes[modification.expected_version - modification.version]  # counted from the last
            saver = _saver(trace, node, slot, memory, write)
            return SpoiledTrace(trace, saver, write, slot, modification)
    return _spoiled_by_assignment(trace, reported)


def _spoiled_by_assignment(trace: Trace, reported: Modification) -> SpoiledTrace | None:
    """An older Dynamo doesn't run `x[i] = y` on its fake tensors, so their graph is intact and shows what was saved."""
    writes = [at for at, step in enumerate(trace.values) if step.is_write]
    for saver, step in reversed(list(enumerate(trace.values))):
        shapes = [step.shape, *(trace.values[operand].shape for operand in step.operands)]
        write = next((at for at in writes if at > saver and trace.memory[at] in step.saves), None)
        if write is not None and reported.shape in shapes:
            slot = "result" if trace.memory[saver] == trace.memory[write] else ""
            return SpoiledTrace(trace, saver, write, slot, reported)
    return None


def _graph_given_to_backend(error: BaseException) -> fx.GraphModule:
    for frame, _ in traceback.walk_tb(error.__traceback__):
        graph = frame.f_locals.get("gm")
        if isinstance(graph, fx.GraphModule):
            return graph
    raise Unreadable("Dynamo's graph is not in the traceback")


def _nodes_below_outputs(graph: fx.GraphModule) -> list[Node]:
    (output,) = graph.graph.find_nodes(op="output")
    examples = [each.meta.get("example_value") for each in output.all_input_nodes]
    found = list(dict.fromkeys(nodes.safe_grad_fn_of(each) for each in examples if isinstance(each, Tensor)))
    seen = set(found)
    for node in found:
        children = {child for child, _ in getattr(node, "next_functions", ())} - seen
        seen |= children
        found += children
    return [node for node in found if node is not None]


def _spoiled_in(node: Node) -> Iterator[tuple[str, Tensor, Modification]]:
    for slot in nodes.saved_slots(node):
        saved = nodes.raw_saved(node, slot)
        try:
            if not any(map(nodes.is_hooked, saved)):
                nodes.unpack(node, slot)
        except RuntimeError as error:
            let_interrupt_pass(error)
            modification = modification_in(str(error))
            for raw in saved if modification else ():
                tensor = nodes.modified_tensor(raw, str(error), modification and modification.version)
                if tensor is not None and modification is not None:
                    yield slot, tensor, modification


def _saver(trace: Trace, node: Node, slot: str, memory: int | None, write: int) -> int:
    """Return the step that made the node. Steps make nodes in order, so it follows all that are known to be older."""
    steps, age = trace.values, nodes.sequence_number(node)
    older = [at for at, step in enumerate(steps) if step.sequence_number is not None and step.sequence_number < age]
    possible = [at for at in range(max(older, default=-1) + 1, write + 1) if steps[at].has_history]
    if slot.startswith("result"):
        savers = [at for at in possible if at < write and trace.memory[at] == memory and not steps[at].is_view]
        return savers[-1]
    users = [at for at in possible if memory in map(trace.memory.__getitem__, steps[at].operands)]
    return min(users, key=lambda at: (steps[at].is_view, steps[at].is_write))
