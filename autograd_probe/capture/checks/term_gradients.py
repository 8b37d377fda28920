"""Computes each term's own gradient, and from those the norms and dot products that measure=True reports."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from autograd_probe import events
from autograd_probe.capture.internals.nodes import unpack
from autograd_probe.capture.internals.tensors import has_own_dispatch
from autograd_probe.capture.state.graph import Graph
from autograd_probe.capture.state.numbers import numbers_of
from autograd_probe.capture.state.running import RunningBackward

MOST_BYTES = 4 * 2**30  # of gradients held at once, for the cosines
SMALL = 4096  # numbers, up to which products are taken in float64

TermGradients = dict[int, Tensor]  # by the variable's position in the graph


def measure_terms(backward: RunningBackward, result: events.Measured, emit: Callable[[object], None]) -> None:
    """Fill in the result's norms and dot products."""
    graph, plan = backward.graph, backward.plan
    reached = _variables_by_term(backward)
    size = sum(graph.variables[position].nbytes for positions in reached.values() for position in positions)
    held: dict[events.Term, TermGradients] = {}
    for root, loss in enumerate(plan.flow.roots):
        scale = _loss_scale(graph, graph.roots[root])
        for term in filter(reached.get, loss.family()):
            held[term] = _gradients(backward, root, term, reached[term], scale)
            if size > MOST_BYTES:
                _add_products(backward, result, {term: held.pop(term)}, [term])
    if size > MOST_BYTES:
        emit(events.Limit(f"cosines need more than {MOST_BYTES >> 30} GiB, so only norms were measured"))
    else:
        _add_products(backward, result, held, [term for loss in plan.flow.roots for term in loss.family()])


def _variables_by_term(backward: RunningBackward) -> dict[events.Term, list[int]]:
    """For each finest term, return the positions of the variables that it reaches, or may reach."""
    plan = backward.plan
    terms_at = [{term for share in shares for term in share.terms} for shares in plan.groups]
    position_of = {leaf.record: position for position, leaf in enumerate(backward.leaves)}
    for share in plan.flow.shares:
        if share.state == "unknown":
            for parameter in position_of.keys() & share.parameters:
                terms_at[position_of[parameter]].update(share.terms)
    reached: dict[events.Term, list[int]] = {term: [] for term in plan.finest}
    for position, terms in enumerate(terms_at):
        for term in terms & reached.keys():  # a share may also name a sum
            reached[term].append(position)
    return reached


def _gradients(
    backward: RunningBackward, root: int, term: events.Term, positions: list[int], scale: float
) -> TermGradients:
    """Run the whole loss backward with the ways into all other terms shut, so that its weights apply as they do."""
    graph, arguments = backward.graph, backward.arguments
    bit = 1 << backward.plan.finest.index(term)
    variables = [graph.variables[position] for position in positions]
    hooks = []
    try:
        for number, terms_behind in backward.plan.gates.items():
            node = graph.nodes[number]
            children = [graph.index.get(child, -1) for child, _ in node.next_functions]
            shut = {edge for edge, child in enumerate(children) if not terms_behind.get(child, bit) & bit}
            hooks.append(node.register_hook(functools.partial(_shut, shut)))
        grads = torch.autograd.grad(
            [arguments.outputs[root]], variables, [arguments.grad_outputs[root]], retain_graph=True, allow_unused=True
        )
    finally:
        for hook in hooks:
            hook.remove()
    found: TermGradients = {}
    for position, variable, grad in zip(positions, variables, grads, strict=True):
        if grad is None:
            found[position] = torch.zeros_like(variable)
        elif scale == 1:
            found[position] = grad
        else:
            found[position] = grad / scale
    return found


def _shut(edges: set[int], grad_inputs: tuple[Tensor | None, ...], _: object) -> tuple[Tensor | None, ...]:
    return tuple(None if edge in edges else grad for edge, grad in enumerate(grad_inputs))


def _add_products(
    backward: RunningBackward, result: events.Measured, held: dict[events.Term, TermGradients], terms: list[events.Term]
) -> None:
    """Add the dot products of the held gradients, and the norms of `terms`, which follow from those of their parts."""
    parts_of = {term: [part for part in term.family() if part in held] for term in terms}
    dots: dict[tuple[events.Term, events.Term], dict[events.Parameter, float]] = {}
    beside = _sums_beside(terms)
    dots_of_sums: dict[tuple[events.Term, events.Term], dict[events.Parameter, float]] = {}
    for position, leaf in enumerate(backward.leaves):
        if leaf.record is None:
            continue
        readable = {term: _flat(grads[position]) for term, grads in held.items() if position in grads}
        flat = {term: numbers for term, numbers in readable.items() if numbers is not None}
        products = {}
        for one, other in itertools.combinations_with_replacement(flat, 2):
            products[one, other] = products[other, one] = _dot(flat[one], flat[other])
            if one is not other:
                dots.setdefault((one, other), {})[leaf.record] = products[one, other]
        present_in = {term: [part for part in parts if part in flat] for term, parts in parts_of.items()}
        for first, second in beside:
            pairs = list(itertools.product(present_in[first], present_in[second]))
            if pairs:
                dots_of_sums.setdefault((first, second), {})[leaf.record] = sum(map(products.__getitem__, pairs))
        for term, present in present_in.items():
            if present:
                square = sum(products[one, other] for one in present for other in present)
                norm = math.sqrt(max(square, 0.0))  # rounding can take the square below zero; a NaN stays one
                result.norms.setdefault(term, {})[leaf.record] = norm
    result.dots += [(one, other, by_parameter) for (one, other), by_parameter in dots.items()]
    result.dots_of_sums += [(one, other, by_parameter) for (one, other), by_parameter in dots_of_sums.items()]


def _sums_beside(terms: list[events.Term]) -> list[tuple[events.Term, events.Term]]:
    """Return the pairs of terms that one sum adds up, where at least one of the two has parts itself."""
    pairs = (pair for term in terms for pair in itertools.combinations(term.parts, 2))
    return [(one, other) for one, other in pairs if one.parts or other.parts]


def _dot(one: Tensor, other: Tensor) -> float:
    product = float(one @ other)
    if math.isfinite(product) or one.dtype is torch.float64:
        return product
    return float(one.cpu().double() @ other.cpu().double())  # finite numbers may have overflowed in float32


def _flat(grad: Tensor) -> Tensor | None:
    """Return the gradient as a vector of real numbers, in a precision that is good for a dot product."""
    if grad.layout is not torch.strided:
        grad = grad.to_dense()
    numbers = None if has_own_dispatch(grad) else numbers_of(grad)  # one rank's shard would give a wrong norm
    if numbers is None:
        return None
    flat = numbers.reshape(-1)
    if len(flat) <= SMALL and flat.is_cpu:
        return flat.double()
    if flat.element_size() < 4:
        return flat.float()
    return flat


def _loss_scale(graph: Graph, root: int) -> float:
    """Return the factor by which a GradScaler has multiplied the loss. Its product lies just below the root."""
    number = root
    for _ in range(4):
        op = graph.ops[number]
        if op is not None and op.is_loss_scaling:
            return float(unpack(graph.nodes[number], "other")[0])
        if len(graph.children[number]) != 1:
            break
        (number,) = graph.children[number]
    return 1.0
