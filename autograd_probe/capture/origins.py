"""Which nodes of a graph to check for NaN and infinity, and which of them was the origin."""

from __future__ import annotations

import collections
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from torch import Tensor

from autograd_probe import events
from autograd_probe.capture import finite
from autograd_probe.capture.finite import Check
from autograd_probe.capture.graph import Graph

if TYPE_CHECKING:
    from autograd_probe.capture.backward import Run
    from autograd_probe.capture.flow import Plan

# These only move, drop or add up gradient.
_ROUTING = frozenset(
    [
        "Add",
        "Sub",
        "Rsub",
        "Neg",
        "Sum",
        "Mean",
        "T",
        "Transpose",
        "Permute",
        "View",
        "UnsafeView",
        "Reshape",
        "ReshapeAlias",
        "Squeeze",
        "Unsqueeze",
        "Expand",
        "Clone",
        "Alias",
        "Select",
        "Slice",
        "Split",
        "SplitWithSizes",
        "UnsafeSplit",
        "Unbind",
        "Cat",
        "Stack",
        "Index",
        "IndexSelect",
        "Gather",
        "AsStrided",
        "Repeat",
        "Flip",
        "Roll",
        "Where",
        "MaskedFill",
        "Relu",
        "Threshold",
        "Hardtanh",
        "Clamp",
        "MaxPool2DWithIndices",
        "AvgPool2D",
        "AdaptiveAvgPool2D",
        "ConstantPadNd",
        "Embedding",
    ]
)
# Of these, only the gradient for the input is checked. The step checks those for the parameters anyway.
_LAYERS = frozenset({"Addmm", "Mm", "Convolution", "NativeLayerNorm", "NativeBatchNorm", "CudnnBatchNorm"})


@dataclass(eq=False)
class Checks:
    """What to check in graphs of one form."""

    hooked: list[tuple[int, tuple[int, ...]]]  # nodes, and which of their results
    order: list[int]
    children: list[list[int]]
    suspects: dict[int, tuple[events.Operation | None, str]]  # every node that can be an origin
    parameters: dict[events.Parameter, int]


@dataclass(eq=False)
class Watch:
    """One backward's results."""

    checks: Checks
    results: dict[int, tuple[Check, Check]] = field(default_factory=dict)  # of what came in, and what went out
    loss: tuple[Tensor, events.Backward, dict[events.Term, list[Check]]] | None = None


def plan_checks(graph: Graph, plan: Plan, run: Run) -> Checks:
    names = [graph.name_of(number) for number in range(len(graph.nodes))]
    suspects = {
        n: (op.described() if (op := graph.ops[n]) else None, names[n]) for n in plan.runs if names[n] not in _ROUTING
    }
    to_leaf = [not children for children in graph.children]  # by nothing but routing
    leaves_op = [True] * len(names)  # before another suspect of its own operation gets the gradient
    for number in reversed(graph.order):
        children, op = graph.children[number], graph.ops[number]
        if children and number not in suspects:
            to_leaf[number] = all(to_leaf[child] for child in children)
            leaves_op[number] = any(graph.ops[c] is not op or (c not in suspects and leaves_op[c]) for c in children)
    hooked = []
    for number in suspects:
        positions = []
        for position, (node, _) in enumerate(graph.nodes[number].next_functions):
            child = graph.index.get(node)
            if child is None or (to_leaf[child] and names[number] in _LAYERS):
                continue
            inner = graph.ops[child] is graph.ops[number] and graph.ops[number] is not None
            if not inner or (child not in suspects and leaves_op[child]):
                positions.append(position)
        if positions:
            hooked.append((number, tuple(positions)))
    records = {leaf.record: number for number, leaf in zip(graph.accumulators, run.leaves, strict=True) if leaf.record}
    return Checks(hooked, graph.order, graph.children, suspects, records)


def origin_of(watch: Watch, bad: list[events.Parameter]) -> tuple[events.Operation | None, str] | None:
    """Follow non-finite gradient down from where it began. A node whose results were finite has dropped it."""
    checks = watch.checks
    results = {number: tuple(map(finite.read, pair)) for number, pair in watch.results.items()}
    hooked = dict(checks.hooked)
    carried: dict[int, int] = {}
    unchecked: dict[int, set[int]] = collections.defaultdict(set)  # the suspects that hand a node gradient unchecked
    for number in checks.order:
        came_finite, went_finite = results.get(number, (True, True))
        origin = carried.get(number)
        if number in hooked and went_finite:
            origin = None
        elif number in hooked and (came_finite or origin is None):
            inside = [n for n in unchecked[number] if checks.suspects[n][0] and checks.suspects[number][0]]
            origin = number if came_finite else next(iter(inside), None)
        for child in checks.children[number]:
            if origin is not None:
                carried.setdefault(child, origin)
            if number in checks.suspects:
                unchecked[child] |= {number} if number not in hooked or checks.suspects[number][1] in _LAYERS else set()
            elif len(unchecked[child]) < 8:
                unchecked[child] |= unchecked[number]
    numbers = [checks.parameters[record] for record in bad if record in checks.parameters]
    for number in numbers:
        if number in carried:
            return checks.suspects[carried[number]]
    if not numbers or not all(went_finite for _, went_finite in results.values()):
        return None
    # All that was checked was finite, which leaves a layer's gradient for its own parameters.
    layers = {checks.suspects[n][0].stack: n for number in numbers for n in unchecked[number] if checks.suspects[n][0]}  # type: ignore[union-attr]
    return checks.suspects[next(iter(layers.values()))] if len(layers) == 1 else None
