"""Keeps a gradient with the loss that made it, when the program passes it on with `backward(gradient)`.

That is how the stages of a pipeline are joined: one backward ends at a detached copy of an activation, and the next
starts at the activation with the copy's `.grad`. The second gets the plan of its own graph, with the terms of the
first in place of the activation.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

from autograd_probe import events
from autograd_probe.capture.state.graph import Graph
from autograd_probe.capture.state.op import Op
from autograd_probe.capture.state.part import Part
from autograd_probe.capture.state.plan import Plan
from autograd_probe.capture.state.provenance import Leaf, Provenance
from autograd_probe.capture.state.running import RunningBackward
from autograd_probe.capture.tracking.gradients import Gradients
from autograd_probe.source.lines import Stack, TorchPart

MOST_SOURCES = 64  # the backwards that one gradient is traced to, and the plans that are derived from one

_SPLIT_BACKWARD = "the schedule splits each backward into one for inputs and one for weights; try a 1F1B schedule"


class Source(NamedTuple):
    """The terms of one backward that a gradient holds."""

    flow: events.Flow
    terms: tuple[events.Term, ...]
    begun_at: Stack  # the line of the first backward in the chain
    cut_at: Stack | None = None  # the line that made the copy at which that backward ended


Sources = tuple[Source, ...]
Replacements = dict[events.Term, Sequence[events.Term]]


class PassedGradients(Part):
    gradients: Gradients

    def setup(self) -> None:
        self._copies: weakref.WeakKeyDictionary[Plan, list[int]] = weakref.WeakKeyDictionary()  # among its variables
        self._in_leaves: weakref.WeakKeyDictionary[Leaf, Sources] = weakref.WeakKeyDictionary()
        # For grad() with respect to an activation, by the lines of the call and of the activation
        self._in_results: dict[tuple[Stack | None, Stack | None], Source] = {}
        self._derived: weakref.WeakKeyDictionary[Plan, dict[object, Plan]] = weakref.WeakKeyDictionary()
        self._replacements: weakref.WeakKeyDictionary[Plan, Replacements] = weakref.WeakKeyDictionary()

    def before_backward(self, backward: RunningBackward, grads: list[Tensor | None]) -> None:
        """Give the backward the terms that are passed to it, and note those that it will leave in copies."""
        if self._in_leaves or self._in_results or self._replacements:
            self._take_over(backward)
        for position in self._copies_in(backward):
            leaf = backward.leaves[position]
            adds = grads[position] is not None and leaf.record in self.gradients.holding
            earlier = self._in_leaves.get(leaf, ()) if adds else ()
            sources = dict.fromkeys((*earlier, _source_at(backward, position)))
            self._in_leaves[leaf] = tuple(sources)[-MOST_SOURCES:]

    def after_grad(self, backward: RunningBackward) -> None:
        """Note the terms in what `grad()` returned for copies and activations."""
        if backward.arguments.create_graph:  # its results are a part of the forward
            return
        if backward.stack.passes(TorchPart.PIPELINE):
            weights = [leaf.record for leaf in backward.leaves if leaf.record and not leaf.record.is_input]
            self.context.emit(events.NotFollowed(weights, _SPLIT_BACKWARD))
        for position in self._copies_in(backward):
            self._in_leaves[backward.leaves[position]] = (_source_at(backward, position),)
        plan, graph = backward.plan, backward.graph
        for wanted in backward.arguments.inputs:
            number = graph.index.get(wanted.grad_fn) if isinstance(wanted, Tensor) else None
            op = None if number is None else graph.ops[number]
            if number is not None and op is not None:
                terms = tuple(plan.terms_in(plan.masks[number]))
                self._in_results[backward.stack, op.stack] = Source(plan.flow, terms, _begun_at(backward))

    def _copies_in(self, backward: RunningBackward) -> list[int]:
        """Return the variables that were made from another value, and so are no weights."""
        copies = self._copies.get(backward.plan)
        if copies is None:
            pairs = enumerate(zip(backward.leaves, backward.plan.groups, strict=True))
            copies = [position for position, (leaf, shares) in pairs if shares and _is_copy(leaf)]
            self._copies[backward.plan] = copies
        return copies

    def _take_over(self, backward: RunningBackward) -> None:
        plan = backward.plan
        outer = backward.outer
        if outer is None or not outer.is_read:
            by_root = self._sources_by_root(backward)
            if not any(by_root):
                return
            derived = self._derived.setdefault(plan, {})
            if by_root not in derived:
                if len(derived) >= MOST_SOURCES:
                    derived.clear()
                derived[by_root] = self._joined(plan, by_root)
            backward.plan = derived[by_root]
            backward.event.begun_at = next(source.begun_at for sources in by_root for source in sources)
        elif outer.plan in self._replacements:  # a reentrant checkpoint carries the terms of the backward around it
            derived = self._derived.setdefault(plan, {})
            if not derived:
                derived[None] = self._with_terms(plan, self._replacements[outer.plan], plan.flow.roots)
            backward.plan = derived[None]
        backward.event.flow = backward.event.reading.flow = backward.plan.flow

    def _sources_by_root(self, backward: RunningBackward) -> tuple[Sources, ...]:
        found: list[Sources] = []
        for root, gradient in zip(backward.graph.roots, backward.arguments.grad_outputs, strict=False):
            if gradient is None or gradient.numel() == 1:  # a single number only weighs a loss
                found.append(self._sources_of(backward, _factor_of_surrogate(backward.graph, root), None))
            else:
                found.append(self._sources_of(backward, self.gradients.use(gradient), backward.graph.ops[root]))
        return tuple(found)

    def _sources_of(self, backward: RunningBackward, gradient: Provenance | None, activation: Op | None) -> Sources:
        if gradient is None:
            return ()
        leaves = [leaf for mask in (gradient.gradients or {}).values() for leaf in self.tensors.leaves_in(mask)]
        backward.passed_from += [leaf.record for leaf in leaves if leaf.record and leaf in self._in_leaves]
        sources = [source for leaf in leaves for source in self._in_leaves.get(leaf, ())]
        if activation is not None:
            keys = [(cut.stack, activation.stack) for cut in gradient.cuts if cut.kind == "grad"]
            sources += [self._in_results[key] for key in keys if key in self._in_results]
        return tuple(source for source in dict.fromkeys(sources) if source.terms)

    def _joined(self, plan: Plan, by_root: tuple[Sources, ...]) -> Plan:
        replacements: Replacements = {}
        roots: list[events.Term] = []
        is_linked = True  # the earlier flows lead from their losses to this graph's first layers
        for root, sources in zip(plan.flow.roots, by_root, strict=True):
            if not sources:
                roots.append(root)
                continue
            terms = list(dict.fromkeys(term for source in sources for term in source.terms))
            replacements.update(dict.fromkeys(root.family(), terms))
            roots += [loss for source in sources for loss in source.flow.roots]
            for source in sources:
                _bridge(source)
                is_linked &= source.cut_at is not None
        joined = self._with_terms(plan, replacements, list(dict.fromkeys(roots)))
        if all(by_root):
            joined.flow.weights = ()
            if is_linked:
                joined.flow.links = [link for link in joined.flow.links if link.source is not None]
        return joined

    def _with_terms(self, plan: Plan, replacements: Replacements, roots: Sequence[events.Term]) -> Plan:
        """Return a copy of the plan whose flow has other terms. Its masks still count the old ones."""

        def replaced(terms: Iterable[events.Term]) -> list[events.Term]:
            return list(dict.fromkeys(new for term in terms for new in replacements.get(term, [term])))

        old = plan.flow
        shares = {share: dataclasses.replace(share, terms=replaced(share.terms)) for share in old.shares}
        flow = dataclasses.replace(
            old,
            roots=roots,
            shares=list(shares.values()),
            links=[dataclasses.replace(link, terms=replaced(link.terms)) for link in old.links],
            if_interrupted=[dataclasses.replace(share, terms=replaced(share.terms)) for share in old.if_interrupted],
        )
        groups = [[shares[share] for share in group] for group in plan.groups]
        values = {**{root: [] for root in roots}, **plan.values}
        derived = dataclasses.replace(plan, flow=flow, groups=groups, values=values, arrivals=None)
        self._replacements[derived] = replacements
        return derived


def _factor_of_surrogate(graph: Graph, number: int) -> Provenance | None:
    """Return the gradient in `(activation * gradient).sum()` or in their dot product, which passes it on as well."""
    while True:
        op = graph.ops[number]
        if op is None or len(graph.children[number]) != 1:
            return None
        if op.kind.stem in ("dot", "mul") and op.given_gradient is not None:
            return op.given_gradient
        if op.kind.stem not in ("sum", "mean", "mul", "div"):
            return None
        number = graph.children[number][0]


def _is_copy(leaf: Leaf) -> bool:
    return bool(leaf.cuts) and leaf.record is not None and not leaf.record.owners


def _source_at(backward: RunningBackward, position: int) -> Source:
    leaf = backward.leaves[position]
    shares = backward.plan.groups[position]
    terms = tuple(term for share in shares if share.state != "weight-0" for term in share.terms)
    return Source(backward.plan.flow, terms, _begun_at(backward), leaf.cuts[0].stack if leaf.cuts else None)


def _begun_at(backward: RunningBackward) -> Stack:
    return backward.event.begun_at or backward.stack


def _bridge(source: Source) -> None:
    """The gradient was carried across this cut after all, so it is a plain link."""
    for link in source.flow.links:
        if link.cut and source.cut_at and link.cut.stack is source.cut_at:
            link.cut = None
