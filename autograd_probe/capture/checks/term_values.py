"""Works out, in a sampled iteration, how much each term adds to its loss.

That is the term's value, which the forward noted, times its weight. The weight is the gradient on the edge at which
the term enters its sum, so it covers constants, means, masks and learned weights alike.
"""

from __future__ import annotations

import collections
import functools
import math
from dataclasses import dataclass, field

from torch import Tensor

from autograd_probe import events
from autograd_probe.capture.checks.check import SampledCheck
from autograd_probe.capture.internals.derivatives import is_plain_addition
from autograd_probe.capture.internals.tensors import unnoticed
from autograd_probe.capture.state.numbers import all_numbers_of
from autograd_probe.capture.state.part import guarded
from autograd_probe.capture.state.plan import Addends
from autograd_probe.capture.state.readout import UNREAD, Magnitude, Readout
from autograd_probe.capture.state.running import RunningBackward
from autograd_probe.capture.state.sampling import Sampling
from autograd_probe.capture.tracking.summand_values import SummandValues

MOST_BACKWARDS = 1024  # between two steps; a program that never steps would otherwise be sampled for ever
_ONE = Magnitude(1.0)
_NOT_READ = Magnitude(UNREAD)

Grads = tuple[Tensor | None, ...]
Edge = tuple[int, Magnitude | Tensor | None]  # its index in `next_functions`, and the value that came along it
# What a hook reads at an index of its node's results: the gradient, or its dot product with a vector
Question = tuple[int, Tensor | None, Magnitude]


@dataclass(eq=False)
class _Loss:
    """What was asked about one loss in one backward."""

    term: events.Term
    serial: int  # of the operation that made it
    accumulates: bool
    value: Magnitude
    seed: Magnitude  # the gradient with which backward began
    before_scaling: Magnitude = _ONE  # the gradient as it enters and leaves a scaler's product
    after_scaling: Magnitude = _ONE
    products: list[tuple[events.Term, Magnitude, Magnitude]] = field(default_factory=list)  # values and weights


@dataclass
class _Total:
    term: events.Term
    serial: int
    accumulates: bool
    value: float | None


class TermValues(SampledCheck):
    summands: SummandValues
    readout: Readout
    sampling: Sampling

    def setup(self) -> None:
        # These are about the backwards since the latest step.
        self._backwards = 0
        self._iteration = 0
        self._is_whole = True
        self._totals: dict[object, _Total] = {}
        self._running: list[_Loss] = []

    def before_backward(self, backward: RunningBackward) -> None:
        arguments = backward.arguments
        if backward.outer is not None:
            return
        self._running = []
        if self._backwards and self._iteration != self.sampling.iteration:  # `steps=` has left out their step
            self.take()
        self._iteration = self.sampling.iteration
        self._backwards += 1
        if self._backwards > MOST_BACKWARDS:
            self.sampling.give_up_losses()
        if not self.sampling.reads_losses:
            self._is_whole = False
            return
        if self.sampling.rested_in == self.sampling.iteration:  # a new probe came between two backwards
            self._is_whole = False
        questions: dict[int, list[Question]] = collections.defaultdict(list)
        roots = zip(
            backward.plan.addends, backward.graph.roots, arguments.outputs, arguments.grad_outputs, strict=False
        )
        for addends, root, output, seed in roots:
            value = self.summands.number_in(output) if isinstance(output, Tensor) else None
            if value is None:
                continue
            loss = _Loss(addends.loss, backward.graph.serial_of(root), arguments.accumulate_grad, value, _ONE)
            if addends.entries:
                loss.seed = self.readout.number(seed) or _NOT_READ
                self._ask_about_terms(backward, addends, loss, questions)
            if addends.scaling is not None:
                hook = functools.partial(self._read_scale, loss)
                backward.node_hooks.append(backward.graph.nodes[addends.scaling].register_hook(hook))
            self._running.append(loss)
        for number, asked in questions.items():
            hook = functools.partial(self._read_weights, asked)
            backward.node_hooks.append(backward.graph.nodes[number].register_hook(hook))

    def _ask_about_terms(
        self, backward: RunningBackward, addends: Addends, loss: _Loss, questions: dict[int, list[Question]]
    ) -> None:
        graph = backward.graph
        edges: dict[int, list[Edge]] = {}
        weights: list[Magnitude | None] = []  # for each addend; None if that is no single number
        for addend in addends.entries:
            value: Magnitude | Tensor | None = None
            weight: Magnitude | None = None
            if addend.node is not None:
                if addend.node not in edges:
                    edges[addend.node] = self._edges_of(backward, addend.node)
                index, value = edges[addend.node][addend.position]
                above = loss.seed if addend.parent is None else weights[addend.parent]
                if addend.is_at_top and above is not None and is_plain_addition(graph.nodes[addend.node]):
                    weight = above  # this spares a long running sum a hook for each summand
                elif isinstance(value, Tensor):
                    product = Magnitude(UNREAD)
                    questions[addend.node].append((index, value, product))
                    value = product
                    weights.append(None)
                    if addend.term is not None:
                        loss.products.append((addend.term, product, _ONE))
                    continue
                elif value is not None:
                    weight = Magnitude(UNREAD)
                    questions[addend.node].append((index, None, weight))
            weights.append(weight)
            if addend.term is not None:
                number = value if isinstance(value, Magnitude) else _NOT_READ
                loss.products.append((addend.term, number, weight or _NOT_READ))

    def _edges_of(self, backward: RunningBackward, number: int) -> list[Edge]:
        """Return an edge for each child that the graph has for the node."""
        next_functions = enumerate(backward.graph.nodes[number].next_functions)
        edges: list[Edge] = [(index, self.summands.value_at(*edge)) for index, edge in next_functions if edge[0]]
        children = backward.graph.children[number]
        if len(edges) != len(children):  # a Function that only passes its arguments on has led nowhere
            return [(0, None)] * len(children)
        return edges

    @guarded
    def _read_weights(self, questions: list[Question], grad_inputs: Grads, _: Grads) -> None:
        for index, vector, answer in questions:
            gradient = grad_inputs[index]
            if vector is not None:
                gradient = _dot(gradient, vector)
            self.readout.number(gradient, into=answer)

    @guarded
    def _read_scale(self, loss: _Loss, grad_inputs: Grads, grad_outputs: Grads) -> None:
        loss.before_scaling = self.readout.number(grad_outputs[0]) or _NOT_READ
        loss.after_scaling = self.readout.number(grad_inputs[0]) or _NOT_READ

    def after_backward(self, backward: RunningBackward) -> None:
        if backward.outer is not None:
            return
        losses, self._running = self._running, []
        if losses and not backward.has_failed:
            self.readout.later(_add_up, losses, self._totals)

    def take(self) -> dict[object, _Total]:
        """Start anew, and return the totals of the backwards so far. They are complete in a callback of `Readout`."""
        totals = self._totals if self._is_whole else {}
        if self._backwards:
            self._backwards = 0
            self._is_whole = True
            self._totals = {}
        return totals

    def is_busy(self) -> bool:
        return bool(self._backwards or self._totals)

    def end_iteration(self) -> None:
        if not self.sampling.reads_losses:
            self.summands.drop_vectors()

    def end_block(self) -> None:
        self.summands.drop_vectors()


def values_of(totals: dict[object, _Total]) -> dict[events.Term, float]:
    return {total.term: total.value for total in totals.values() if total.value is not None}


def _dot(gradient: Tensor | None, vector: Tensor) -> Tensor | None:
    with unnoticed():
        weights = all_numbers_of(gradient)
        if weights is None or weights.shape != vector.shape:
            return None
        if vector.element_size() < 4:
            weights = weights.float()
        return (weights * vector).sum()


def _add_up(losses: list[_Loss], totals: dict[object, _Total]) -> None:
    """The backwards before one step add up, as their gradients do. A loss that is run backward twice counts once."""
    for loss in losses:
        for term, value in _weighted_values(loss).items():
            key = term.name, term.stack
            total = totals.get(key)
            if total is None or (loss.accumulates and not total.accumulates):  # grad() was only a look at it
                totals[key] = _Total(term, loss.serial, loss.accumulates, value)
            elif total.accumulates == loss.accumulates and total.serial != loss.serial:
                total.serial = loss.serial
                total.value = _sum(total.value, value)


def _weighted_values(loss: _Loss) -> dict[events.Term, float | None]:
    scale = _quotient(_known(loss.after_scaling), _known(loss.before_scaling))
    values = {loss.term: _quotient(_known(loss.value), scale)}
    for term, number, weight in loss.products:
        factor = _quotient(_quotient(_known(weight), _known(loss.seed)), scale)
        value = None
        if factor is not None and number.value is not UNREAD:
            value = number.value * factor
        values[term] = _sum(values.get(term, 0.0), value)
    return values


def _known(answer: Magnitude) -> float | None:
    return None if answer.value is UNREAD else answer.value


def _sum(one: float | None, other: float | None) -> float | None:
    if one is None or other is None:
        return None
    return one + other


def _quotient(value: float | None, divisor: float | None) -> float | None:
    if value is None or not divisor or not math.isfinite(divisor):
        return None
    return value / divisor
