"""Chooses the nodes of a graph to check for NaN and infinity, and works out from the checks where one began.

A hook on every node would be slow, so most get none. A node that only routes gradient is never a suspect. A layer with
a weight and a bias is judged by their gradients, its witnesses. The other suspects are hooked. Nodes are given by their
numbers in the `Graph`, and a gradient is called spoiled if it isn't finite.
"""

from __future__ import annotations

import collections
from collections.abc import Sequence
from dataclasses import dataclass, field

from autograd_probe import events
from autograd_probe.capture.internals import derivatives
from autograd_probe.capture.state.graph import Graph
from autograd_probe.capture.state.readout import Finite, is_finite

_UNKNOWN = -1  # stands among the numbers of suspects for a user's hook, or whatever spoiled a gradient further up
_ENOUGH_CANDIDATES = 8  # a node that has this many collects no more, which keeps the walk linear
_WITH_WEIGHTS = derivatives.LAYERS | {derivatives.COMPILED_REGION}  # those gradients are checked in `.grad` anyway

Suspect = tuple[events.Operation | None, str]  # a forward operation, with the name of its backward function


@dataclass(eq=False)
class NodeChecks:
    """What to check in graphs of one form. It keeps their shape, since the verdict comes when the graph is gone."""

    order: list[int]  # each node before its children
    children: list[tuple[int, ...]]
    suspects: dict[int, Suspect]  # every node that can be an origin
    hooked: dict[int, tuple[int, ...]] = field(default_factory=dict)  # nodes, and which of their results to check
    witnessed: dict[int, tuple[int, ...]] = field(default_factory=dict)  # layers, and their weight and bias
    exclusive: set[int] = field(default_factory=set)  # the witnessed layers whose parameters nothing else uses


@dataclass(eq=False)
class Evidence:
    """The evidence that the checks gathered in one backward. A hooked node that is not in `results` was finite."""

    checks: NodeChecks
    results: dict[int, tuple[Finite, Finite]] = field(default_factory=dict)  # of what came in, and what went out
    leaves: dict[int, tuple[events.Parameter, Finite]] = field(default_factory=dict)  # that it added to, if in doubt
    is_watched: bool = False  # `leaves` has every gradient as it arrived; see `own_gradients.py`
    seeds: Finite = True  # of the gradients that it started from
    passed_from: Sequence[events.Parameter] = ()  # the copies in which an earlier backward had left those
    tampered: set[int] = field(default_factory=set)  # the nodes whose gradient passes a hook of the user's first
    nested: dict[int | None, Evidence] = field(default_factory=dict)  # by the reentrant checkpoint that ran each


def plan_checks(graph: Graph, executed: list[int]) -> NodeChecks:
    """Decide how to check each of the nodes in `executed`, which are those that the backward executes."""
    suspects = _suspects_among(graph, executed)
    checks = NodeChecks(graph.order, graph.children, suspects)
    leaf_behind = _leaves_behind(graph, suspects)
    exits = _exits_of_operations(graph, suspects)
    uses = collections.Counter(graph.edges)
    for number, (_, name) in suspects.items():
        is_layer = name in derivatives.LAYERS
        parameters = [leaf_behind[child] for child in graph.children[number] if child in leaf_behind]
        if is_layer and len(parameters) > 1:
            checks.witnessed[number] = tuple(parameters)
            if all(uses[leaf] == 1 for leaf in parameters):
                checks.exclusive.add(number)
            continue
        skips_leaves = name in _WITH_WEIGHTS
        positions = []
        for position, (node, _) in enumerate(graph.nodes[number].next_functions):
            child = graph.index.get(node)
            if child is None or (skips_leaves and child in leaf_behind):
                continue
            # Of the suspects that one operation made, only the last on each way needs a hook.
            if graph.ops[child] is not graph.ops[number] or exits[child]:
                positions.append(position)
        if positions:
            checks.hooked[number] = tuple(positions)
    return checks


def _suspects_among(graph: Graph, executed: list[int]) -> dict[int, Suspect]:
    """Return the nodes that compute something, and so can turn a finite gradient into a spoiled one."""
    suspects: dict[int, Suspect] = {}
    for number in executed:
        op, name = graph.ops[number], graph.name_of(number)
        if name in derivatives.ROUTING:
            continue
        if op is None:
            suspects[number] = (None, name)
        elif op.kind.torch_name != "dropout":  # its product only applies a mask
            suspects[number] = (op.described(), name)
    return suspects


def _leaves_behind(graph: Graph, suspects: dict[int, Suspect]) -> dict[int, int]:
    """Map each node that only routes or casts a single leaf, as in `weight.t()`, to that leaf's accumulator."""
    leaf_behind = {number: number for number in graph.accumulators}
    for number in reversed(graph.order):
        children = graph.children[number]
        if len(children) == 1 and children[0] in leaf_behind:
            if number not in suspects or graph.name_of(number) == derivatives.CAST:
                leaf_behind[number] = leaf_behind[children[0]]
    return leaf_behind


def _exits_of_operations(graph: Graph, suspects: dict[int, Suspect]) -> list[bool]:
    """Tell for each node whether gradient that arrives there can leave the node's operation and meet no suspect."""
    ops = graph.ops
    exits = [True] * len(graph.nodes)
    for number in reversed(graph.order):
        children = graph.children[number]
        if number in suspects:
            exits[number] = False
        elif children:
            exits[number] = any(ops[child] is not ops[number] or exits[child] for child in children)
    return exits


def origin_of(evidence: Evidence, spoiled: set[events.Parameter]) -> Suspect | None:
    """Return the operation whose backward spoiled these parameters' gradients, if the evidence singles one out."""
    targets = [number for number, (record, _) in evidence.leaves.items() if record in spoiled]
    return _origin_above(evidence, targets)


def _origin_above(evidence: Evidence, targets: list[int]) -> Suspect | None:
    """Return the topmost origin whose spoiled gradient arrives at one of the targets."""
    spoiled = {number for number, (_, check) in evidence.leaves.items() if not is_finite(check)}
    for by_elimination in (False, True):  # a node that was caught in the act comes first
        origin_at = _Replay(evidence, spoiled, by_elimination).origins()
        found = {origin_at[number] for number in targets if number in origin_at}
        if found:
            origin = next(number for number in evidence.checks.order if number in found)
            return _origin_inside(evidence.nested.get(origin)) or evidence.checks.suspects[origin]
    return None


def _origin_inside(evidence: Evidence | None) -> Suspect | None:
    """Look inside a reentrant checkpoint for the origin of what it handed on to its inputs.

    In the checkpoint's own graph, those inputs are the leaves without a name.
    """
    if evidence is None:
        return None
    ends = [number for number, children in enumerate(evidence.checks.children) if not children]
    return _origin_above(evidence, [number for number in ends if number not in evidence.leaves])


class _Replay:
    """Walks down the graph as the gradient did, and reads the evidence at each node.

    Two things travel along the edges. The `origin` is the node at which the gradient is known to have been spoiled.
    The `candidates` are the suspects that it has passed since it was last checked. With `by_elimination`, a gradient
    that turns up spoiled is blamed on its candidates if they all come from one line.
    """

    def __init__(self, evidence: Evidence, spoiled: set[int], by_elimination: bool) -> None:
        self._evidence, self._checks = evidence, evidence.checks
        self._spoiled = spoiled  # accumulators
        self._by_elimination = by_elimination

    def origins(self) -> dict[int, int]:
        """Map each node at which spoiled gradient arrives to its origin, where that is known."""
        evidence, checks = self._evidence, self._checks
        trusted = evidence.leaves.keys() - evidence.tampered
        origin_at: dict[int, int] = {}
        candidates_at: dict[int, set[int]] = collections.defaultdict(set)
        for number in checks.order:
            origin, candidates = origin_at.get(number), candidates_at[number]
            if number in evidence.tampered:
                candidates = candidates | {_UNKNOWN}
            witnesses = [leaf for leaf in checks.witnessed.get(number, ()) if leaf in trusted]
            if number in checks.hooked:
                origin, candidates = self._pass_hooked(number, origin, candidates)
            elif witnesses:
                origin, candidates = self._pass_layer(number, witnesses, origin, candidates)
            elif number in checks.suspects:
                candidates = candidates | {number}
            elif number in self._spoiled and origin is None:
                culprit = self._sole(candidates)
                if culprit is not None:
                    origin_at[number] = culprit
            for child in checks.children[number]:
                if origin is not None:
                    origin_at.setdefault(child, origin)
                if len(candidates_at[child]) < _ENOUGH_CANDIDATES:
                    candidates_at[child] |= candidates
        return origin_at

    def _pass_hooked(self, number: int, origin: int | None, candidates: set[int]) -> tuple[int | None, set[int]]:
        """Return the origin and the candidates that a hooked node hands on."""
        came_finite, went_finite = map(is_finite, self._evidence.results.get(number, (True, True)))
        if went_finite:
            origin = None  # the node has dropped whatever was spoiled
        elif came_finite:
            origin = number
        elif origin is None:
            origin = self._sole(candidates)
        if not came_finite:
            return origin, {_UNKNOWN}
        _, name = self._checks.suspects[number]
        if name in _WITH_WEIGHTS:  # the hook did not check the gradient of its weight
            return origin, {number}
        return origin, set()

    def _pass_layer(
        self, number: int, witnesses: list[int], origin: int | None, candidates: set[int]
    ) -> tuple[int | None, set[int]]:
        """Return the origin and the candidates that a layer hands on.

        A spoiled gradient that enters a layer spoils all its witnesses, so one finite witness proves that none did.
        """
        are_spoiled = [leaf in self._spoiled for leaf in witnesses]
        if not any(are_spoiled):
            return None, {number}
        if number not in self._checks.exclusive:  # another use of its parameters may be what spoiled them
            if not all(are_spoiled):
                origin = None
            return origin, candidates | {number}
        if not all(are_spoiled):
            return number, {number}
        if origin is None:
            origin = self._sole(candidates or {number})
        return origin, {_UNKNOWN}

    def _sole(self, candidates: set[int]) -> int | None:
        """Return a candidate to blame by elimination, if that is allowed and they all come from the same line."""
        if not self._by_elimination or _UNKNOWN in candidates:
            return None
        by_line: dict[object, int] = {}
        for number in candidates:
            operation, _ = self._checks.suspects[number]
            line = operation.stack if operation else None
            by_line[line] = number
        if len(by_line) != 1:
            return None
        return next(iter(by_line.values()))
