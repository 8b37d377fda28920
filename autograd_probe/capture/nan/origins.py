"""Which nodes of a graph to check for NaN and infinity, and which of them was the origin."""

from __future__ import annotations

import collections
from dataclasses import dataclass, field

from autograd_probe import events
from autograd_probe.capture.backward.graph import Graph
from autograd_probe.capture.nan import finite
from autograd_probe.capture.nan.finite import Check

# These only move, drop or add up gradient.
_ROUTING = frozenset(
    """
    Add Sub Rsub Neg Sum Mean T Transpose Permute View UnsafeView Reshape ReshapeAlias Squeeze Unsqueeze Expand Clone
    Alias Select Slice Split SplitWithSizes UnsafeSplit Unbind Cat Stack Index IndexSelect Gather AsStrided Repeat Flip
    Roll Where MaskedFill Relu Threshold Hardtanh Clamp MaxPool2DWithIndices AvgPool2D AdaptiveAvgPool2D ConstantPadNd
    Embedding
    """.split()
)
# A NaN that enters one of these shows in the gradients of its parameters, which are checked anyway.
_LAYERS = frozenset({"Addmm", "Mm", "Convolution", "NativeLayerNorm", "NativeBatchNorm", "CudnnBatchNorm"})
_UNKNOWN = -1  # among the numbers of suspects: a hook, or whatever spoiled a gradient further up

Suspect = tuple[events.Operation | None, str]  # with the name of its backward function


@dataclass(eq=False)
class Checks:
    """What to check in graphs of one form."""

    order: list[int]
    children: list[tuple[int, ...]]
    suspects: dict[int, Suspect]  # every node that can be an origin
    hooked: dict[int, tuple[int, ...]] = field(default_factory=dict)  # nodes, and which of their results
    witnessed: dict[int, tuple[int, ...]] = field(default_factory=dict)  # layers, and their weight and bias
    exclusive: set[int] = field(default_factory=set)  # those whose parameters nothing else uses


@dataclass(eq=False)
class Watch:
    """One backward's results."""

    checks: Checks
    results: dict[int, tuple[Check, Check]] = field(default_factory=dict)  # of what came in, and what went out
    leaves: dict[int, tuple[events.Parameter, Check]] = field(default_factory=dict)  # that it added to, if in doubt
    seeds: Check = True  # of the gradients that it started from
    tampered: set[int] = field(default_factory=set)  # the nodes whose gradient passes a hook of the user's first
    nested: dict[int | None, Watch] = field(default_factory=dict)  # by the reentrant checkpoint that ran each


def plan_checks(graph: Graph, runs: list[int]) -> Checks:
    names, ops = [graph.name_of(number) for number in range(len(graph.nodes))], graph.ops
    names = ["Alias" if op and op.name == "dropout" else name for name, op in zip(names, ops, strict=True)]  # a mask
    suspects = {n: (op.described() if (op := ops[n]) else None, names[n]) for n in runs if names[n] not in _ROUTING}
    checks = Checks(graph.order, graph.children, suspects)
    leaf_behind = {number: number for number in graph.accumulators}  # by nothing but routing and casts
    leaves_op = [True] * len(names)  # before another suspect of its own operation gets the gradient
    for number in reversed(graph.order):
        children = graph.children[number]
        if len(children) == 1 and children[0] in leaf_behind and (number not in suspects or names[number] == "ToCopy"):
            leaf_behind[number] = leaf_behind[children[0]]
        if children and number not in suspects:
            leaves_op[number] = any(ops[c] is not ops[number] or (c not in suspects and leaves_op[c]) for c in children)
    uses = collections.Counter(graph.edges)
    for number in suspects:
        is_layer = names[number] in _LAYERS
        own = [leaf_behind[child] for child in graph.children[number] if child in leaf_behind]
        if is_layer and len(own) > 1:
            checks.witnessed[number] = tuple(own)
            checks.exclusive.update([number] if all(uses[leaf] == 1 for leaf in own) else [])
            continue
        edges = [graph.index.get(node) for node, _ in graph.nodes[number].next_functions]
        positions = [
            position
            for position, child in enumerate(edges)
            if child is not None and not (is_layer and child in leaf_behind)
            if ops[child] is not ops[number] or (child not in suspects and leaves_op[child])
        ]
        if positions:
            checks.hooked[number] = tuple(positions)
    return checks


def origin_of(watch: Watch, spoiled: set[events.Parameter]) -> Suspect | None:
    return _origin_above(watch, [number for number, (record, _) in watch.leaves.items() if record in spoiled])


def _origin_above(watch: Watch, targets: list[int]) -> Suspect | None:
    bad = {number for number, (_, check) in watch.leaves.items() if not finite.read(check)}
    for by_elimination in (False, True):  # a node that was caught in the act comes first
        carried = _follow(watch, bad, by_elimination)
        if found := {carried[number] for number in targets if number in carried}:
            origin = next(number for number in watch.checks.order if number in found)
            return _origin_inside(watch.nested.get(origin)) or watch.checks.suspects[origin]
    return None


def _origin_inside(watch: Watch | None) -> Suspect | None:
    """Of what a checkpoint handed on through its inputs, which are the leaves without a name."""
    if watch is None:
        return None
    ends = [number for number, children in enumerate(watch.checks.children) if not children]
    return _origin_above(watch, [number for number in ends if number not in watch.leaves])


def _follow(watch: Watch, bad: set[int], by_elimination: bool) -> dict[int, int]:
    """For each node that non-finite gradient arrives at, where that began. A node that was finite has dropped it."""
    checks = watch.checks
    witnesses = watch.leaves.keys() - watch.tampered
    carried: dict[int, int] = {}
    unchecked: dict[int, set[int]] = collections.defaultdict(set)  # the suspects that hand a node gradient unchecked

    def sole(candidates: set[int]) -> int | None:
        if _UNKNOWN in candidates:
            return None
        lines = {operation.stack if (operation := checks.suspects[n][0]) else None: n for n in candidates}
        return next(iter(lines.values())) if by_elimination and len(lines) == 1 else None

    for number in checks.order:
        origin, handing = carried.get(number), unchecked[number]
        if number in watch.tampered:
            handing = handing | {_UNKNOWN}
        if number in checks.hooked:
            came_finite, went_finite = map(finite.read, watch.results.get(number, (True, True)))
            origin = None if went_finite else number if came_finite else sole(handing) if origin is None else origin
            handing = {_UNKNOWN} if not came_finite else {number} if checks.suspects[number][1] in _LAYERS else set()
        elif spoiled := [leaf in bad for leaf in checks.witnessed.get(number, ()) if leaf in witnesses]:
            if not any(spoiled):
                origin, handing = None, {number}
            elif number not in checks.exclusive:  # another use of its parameters may be what spoiled them
                origin, handing = origin if all(spoiled) else None, handing | {number}
            elif not all(spoiled):
                origin, handing = number, {number}
            else:
                origin, handing = sole(handing or {number}) if origin is None else origin, {_UNKNOWN}
        elif number in checks.suspects:
            handing = handing | {number}
        elif number in bad and origin is None and (found := sole(handing)) is not None:
            carried[number] = found
        for child in checks.children[number]:
            if origin is not None:
                carried.setdefault(child, origin)
            if len(unchecked[child]) < 8:
                unchecked[child] |= handing
    return carried
