"""Finds the operation inside a compiled graph for whose sake the graph saved a tensor."""

from __future__ import annotations

from typing import NamedTuple

from autograd_probe import events
from autograd_probe.capture.plans.expansion import expanded
from autograd_probe.capture.state.compiled_graphs import CALL, CompiledCall
from autograd_probe.capture.state.graph import Graph
from autograd_probe.capture.state.provenance import Leaf, StorageRecord
from autograd_probe.capture.state.tensors import Tensors


class Saver(NamedTuple):
    operation: events.Operation
    is_result: bool  # the tensor is the operation's own result
    is_needed_uncompiled: bool  # if not, only the compiled backward needs it: to recompute, or for another result


def saver_inside(graph: Graph, number: int, storage: StorageRecord, tensors: Tensors) -> Saver | None:
    """Only an argument or a result of the graph can be written to from outside, so the storage is one of theirs."""
    call: CompiledCall | None = graph.nodes[number].metadata.get(CALL)
    opened = expanded(graph, tensors)
    if call is None or call.inside.is_outline or opened is None:
        return None
    leaves = [at for at, source in enumerate(call.inputs.sources) if source in storage.leaves]
    value = call.storages.get(storage.storage_id, next(iter(leaves), None))
    if value is None:
        return None
    trace = call.inside.trace
    memory = trace.memory[value]
    ops, passed = opened.steps_in(number)
    latest_first = sorted(ops, reverse=True)  # as the engine would run them
    savers = [step for step in latest_first if memory in trace.values[step].saves]
    needed = [step for step in savers if step in passed]
    users = [step for step in sorted(ops) if memory in map(trace.memory.__getitem__, trace.values[step].operands)]
    for step in (*needed, *savers, *users):
        operation = ops[step].described()
        if operation is not None:
            return Saver(operation, trace.memory[step] == memory, bool(needed))
    return None


def leaves_saved_inside(graph: Graph, number: int, tensors: Tensors) -> list[tuple[Leaf, events.Operation | None]]:
    """Return the leaves that a compiled graph's steps need for their backward, each with its step, the latest first."""
    call: CompiledCall | None = graph.nodes[number].metadata.get(CALL)
    opened = expanded(graph, tensors)
    if call is None or call.inside.is_outline or opened is None:
        return []
    trace = call.inside.trace
    leaves = {trace.memory[at]: source for at, source in enumerate(call.inputs.sources) if isinstance(source, Leaf)}
    ops, _ = opened.steps_in(number)
    saves = [(step, memory) for step in sorted(ops, reverse=True) for memory in trace.values[step].saves]
    return [(leaves[memory], ops[step].described()) for step, memory in saves if memory in leaves]
