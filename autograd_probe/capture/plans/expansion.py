"""Opens up the compiled graphs in an autograd graph, so that a plan is made as it would be without torch.compile.

Each step that gradient passes gets a node of its own, numbered after the real ones. The real node of the compiled graph
is left without edges. Once the plan is made, it is projected back onto the real nodes, which are all that checks see.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from autograd_probe import events
from autograd_probe.capture.internals.compiled_functions import is_compiled
from autograd_probe.capture.internals.nodes import Node, function_of, sequence_number
from autograd_probe.capture.internals.traces import Step
from autograd_probe.capture.state.compiled_graphs import CALL, CompiledCall, Inside, outline_of
from autograd_probe.capture.state.graph import Edge, Graph, edge_behind_passing, node_of
from autograd_probe.capture.state.op import OP, Op
from autograd_probe.capture.state.plan import Plan
from autograd_probe.capture.state.tensors import Tensors
from autograd_probe.capture.tracking.compiled_values import Evaluation

_OUTLINED = (
    "of a compiled graph, only which result reaches which parameter could be read; "
    "run once with TORCHDYNAMO_DISABLE=1 for the terms and cuts inside it"
)


def note_uses(graph: Graph, outputs: Sequence[Any]) -> None:
    """Note which results of compiled graphs are used where. Graphs of the same shape can differ in that."""
    graph.root_edges = [edge_behind_passing(node_of(output), output.output_nr) for output in outputs]
    compiled = _compiled_nodes(graph)
    if not compiled:
        return
    edges = list(graph.root_edges)
    for number, children in enumerate(graph.children):
        if not compiled.isdisjoint(children):
            edges += [edge_behind_passing(*edge) for edge in graph.edges_of(number)]
    uses = []
    for node, result in edges:
        if graph.index.get(node) in compiled:
            whole: Op | None = node.metadata.get(OP)
            uses.append((result, type(node), whole and whole.of_result(result).form))
    graph.compiled_uses = uses


def _compiled_nodes(graph: Graph) -> set[int]:
    types = {kind for kind in set(map(type, graph.nodes)) if is_compiled(function_of(kind))}
    if not types:
        return set()
    return {number for number, node in enumerate(graph.nodes) if type(node) in types}


def expanded(graph: Graph, tensors: Tensors) -> ExpandedGraph | None:
    """Return None if the graph has no compiled one."""
    compiled = _compiled_nodes(graph)
    if not compiled:
        return None
    regions = {number: _region_of(graph.nodes[number], tensors) for number in sorted(compiled)}
    return ExpandedGraph(graph, {number: region for number, region in regions.items() if region})


class _Region(NamedTuple):
    """One call of a compiled graph."""

    inside: Inside
    ops: dict[int, Op]  # by value, for the steps that have a history
    edges: dict[int, Edge]  # by value, for the arguments that have one


def _region_of(node: Node, tensors: Tensors) -> _Region | None:
    call: CompiledCall | None = node.metadata.get(CALL)
    whole: Op | None = node.metadata.get(OP)
    if call and whole and whole.passed_on and whole.registry is tensors.token:
        edges = dict(zip(call.inputs.edges, node.next_functions, strict=True))
        return _Region(call.inside, _ops_of(call, whole), edges)
    # It ran out of this probe's sight.
    function = function_of(node)
    outline = function and outline_of(function)
    if not outline or len(node.next_functions) != len(outline.trace.arguments):  # some arguments were numbers
        return None
    ops = {value: Op() for value in outline.results if value is not None}
    return _Region(outline, ops, dict(enumerate(node.next_functions)))


def _ops_of(call: CompiledCall, whole: Op) -> dict[int, Op]:
    """The results keep the records that they got in the forward, which may have been given names since."""
    inside = call.inside
    values = Evaluation(inside, call.inputs, whole.registry).values
    for value, result in zip(inside.results, whole.passed_on, strict=True):
        if value is not None and result is not None:
            values[value] = copy.copy(result)
    first = len(inside.trace.arguments)
    ops = {value: op for value, op in enumerate(values) if value >= first and isinstance(op, Op)}
    modules = _modules_by_path(inside.trace.values, ops)
    for value, op in ops.items():
        running = [modules[path] for path, _ in inside.trace.values[value].modules if path in modules]
        op.place(running[-1] if running else whole.module, whole.serial)
    return ops


def _modules_by_path(steps: list[Step], ops: dict[int, Op]) -> dict[str, events.Module]:
    """Dynamo's path to a module starts at a variable that is gone now, so modules are known by their parameters."""
    modules: dict[str, events.Module] = {}
    for value, op in ops.items():
        for leaf in op.leaves:
            lineage = leaf.record.lineage() if leaf.record else []
            for path, module_class in reversed(steps[value].modules):
                types = [module.type for module in lineage]
                if module_class.__name__ in types:
                    position = types.index(module_class.__name__)
                    modules.setdefault(path, lineage[position])
                    lineage = lineage[position + 1 :]
    return modules


class _StepNode:
    """Stands where the node of a step would, and has what planning reads from a node."""

    next_functions = ()  # `ExpandedGraph.edges_of` has its edges

    def __init__(self, step: Step, age: float) -> None:
        vars(self).update(step.node_attributes)
        self._age = age

    def _sequence_nr(self) -> float:
        return self._age


@functools.cache
def _node_type(name: str) -> type[_StepNode]:
    """A node is known by the name of its type."""
    return type(f"{name}Backward", (_StepNode,), {})


class ExpandedGraph(Graph):
    """`regions` has those compiled graphs that can be opened. The others stay single nodes."""

    def __init__(self, real: Graph, regions: dict[int, _Region]) -> None:
        self._regions = regions
        self._real_count = len(real.nodes)
        self._steps: list[tuple[int, int]] = []  # for each added node, the real node that it lies in, and its value
        self._nodes_of_steps: dict[tuple[int, int], Node] = {}
        self._skips_passing = False
        self.nodes, self.index, self.ops = list(real.nodes), dict(real.index), list(real.ops)
        self.accumulators, self.variables = real.accumulators, real.variables
        self.roots = list(real.roots)
        for position, edge in enumerate(real.root_edges):
            if self.roots[position] in regions:
                self.roots[position] = self.index.get(self._entered(edge)[0], self.roots[position])
        self._edges = [self._make_edges(number) for number, _ in enumerate(self.nodes)]  # this adds nodes as it goes
        self.edges = []
        for edges in self._edges:
            self.edges += [self.index[child] for child, _ in edges if child is not None]
            self.edges.append(-1)
        self.distinct_ops = real.distinct_ops + self.ops_of(range(self._real_count, len(self.nodes)))
        self.reached = set(self.below(*self.roots))  # the rest get only the zeros of a compiled backward

    def edges_of(self, number: int) -> Sequence[Edge]:
        return self._edges[number]

    def _make_edges(self, number: int) -> list[Edge]:
        if number in self._regions:
            return []
        if number < self._real_count:
            return list(map(self._entered, self.nodes[number].next_functions))
        region, value = self._steps[number - self._real_count]
        operands = self._regions[region].inside.trace.values[value].operands
        return [self._entered(self._edge_to(region, operand)) for operand in operands]

    def _entered(self, edge: Edge) -> Edge:
        """Lead an edge that ends at a result of a compiled graph on to the step that made the result."""
        while True:
            node, result = edge
            if node is not None and node not in self.index:
                node, result = edge_behind_passing(node, result)
            number = self.index.get(node)
            if number is None or number not in self._regions:
                return node, result
            edge = self._edge_to(number, self._regions[number].inside.results[result])

    def _edge_to(self, number: int, value: int | None) -> Edge:
        region = self._regions[number]
        if value is None:
            return None, 0
        if value not in region.ops:
            return region.edges.get(value, (None, 0))
        if (number, value) not in self._nodes_of_steps:
            steps = region.inside.trace.values
            age = sequence_number(self.nodes[number]) + value / len(steps)
            node = self._nodes_of_steps[number, value] = _node_type(steps[value].node_name)(steps[value], age)
            self.index[node] = len(self.nodes)
            self.nodes.append(node)
            self.ops.append(region.ops[value])
            self._steps.append((number, value))
        return self._nodes_of_steps[number, value], 0

    def passed(self, executed: list[int]) -> list[int]:
        """Return those of the executed nodes, and of the steps in them, that the losses reach; later steps first."""
        running = set(executed)
        steps = sorted(enumerate(self._steps, self._real_count), key=lambda each: each[1], reverse=True)
        inner = [number for number, (region, _) in steps if region in running]
        return [number for number in (*executed, *inner) if number in self.reached]

    def steps_in(self, number: int) -> tuple[dict[int, Op], set[int]]:
        """Return the records of a compiled graph's steps by their values, and the values that the losses reach."""
        if number not in self._regions:
            return {}, set()
        steps = enumerate(self._steps, self._real_count)
        return self._regions[number].ops, {
            value for at, (owner, value) in steps if owner == number and at in self.reached
        }

    def project(self, plan: Plan) -> None:
        """Leave only real nodes in the plan. A compiled graph's node carries all the terms that pass any step of it."""
        count = self._real_count
        for (region, _), terms in zip(self._steps, plan.masks[count:], strict=True):
            plan.masks[region] |= terms
        del plan.masks[count:]
        for term, numbers in plan.values.items():
            plan.values[term] = [number for number in numbers if number < count]
            results = [result for number in numbers if number >= count for result in self._results_at(number)]
            if results:
                plan.compiled_values[term] = results
        for addends in plan.addends:  # no hook can read the weight on an edge that isn't real
            is_inside = [entry.node is not None and entry.node >= count for entry in addends.entries]
            pairs = zip(addends.entries, is_inside, strict=True)
            addends.entries = [entry._replace(node=None) if inside else entry for entry, inside in pairs]
        plan.seeds = [list(map(self._real_node, numbers)) for numbers in plan.seeds]
        plan.gates = {}  # measure=True can't run a compiled backward twice
        plan.choices = {number: choices for number, choices in plan.choices.items() if number < count}
        plan.has_compiled = True
        if any(region.inside.is_outline for region in self._regions.values()):
            plan.flow.limits.append(_OUTLINED)

    def _real_node(self, number: int) -> int:
        if number < self._real_count:
            return number
        region, _ = self._steps[number - self._real_count]
        return region

    def _results_at(self, number: int) -> list[tuple[int, int]]:
        region, value = self._steps[number - self._real_count]
        results = self._regions[region].inside.results
        return [(region, position) for position, result in enumerate(results) if result == value]
