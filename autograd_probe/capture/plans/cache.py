"""Keeps plans for the forms of graph that each call of backward has had, since training repeats itself."""

from __future__ import annotations

import collections
import weakref

from autograd_probe.capture.internals.checkpoints import results_behind
from autograd_probe.capture.internals.slices import choices_of
from autograd_probe.capture.naming.parameters import Parameters
from autograd_probe.capture.plans.planner import Planner
from autograd_probe.capture.state.graph import Graph
from autograd_probe.capture.state.part import Part
from autograd_probe.capture.state.plan import Plan
from autograd_probe.capture.state.running import RunningBackward
from autograd_probe.capture.tracking.labels import label_terms

MOST_LINES = 256  # whose plans are kept
MOST_FORMS = 64  # for each line, as in a loop over tasks...
MOST_NODES = 30_000  # ...which must fit in so many nodes...
FEWEST_FORMS = 4  # ...unless there are only so many
MOST_UNTRIED = 64  # plans beyond a line's fewest that no second backward has used, over all lines


class PlanCache(Part):
    parameters: Parameters

    def setup(self) -> None:
        self._plans: collections.OrderedDict[object, list[Plan]] = collections.OrderedDict()  # the newest first
        self._untried: weakref.WeakSet[Plan] = weakref.WeakSet()

    def inherit(self, earlier: PlanCache) -> None:
        self._plans, self._untried = earlier._plans, earlier._untried

    def plan_for(self, backward: RunningBackward, targets: list[int] | None) -> Plan:
        """Return the plan for the backward's graph. `targets` are the nodes of its `inputs`, if it has any."""
        outer_plan = outer_node = None
        if backward.outer is not None and backward.outer.is_read:
            outer_plan = backward.outer.plan
            outer_node = backward.outer.running_node()
        key = (backward.stack, outer_plan, outer_node)
        signature = (
            [op.form for op in backward.graph.distinct_ops],
            backward.graph.edges,
            [leaf.record for leaf in backward.leaves],
            targets,
            backward.graph.compiled_uses,
            [leaf.cuts for leaf in backward.leaves if leaf.cuts],
        )
        plans = self._plans.setdefault(key, [])
        self._plans.move_to_end(key)
        known = next((plan for plan in plans if plan.signature == signature and _fits(plan, backward.graph)), None)
        if known is not None:
            self._untried.discard(known)
            if not known.is_outdated:
                return known
        planner = Planner(self.parameters, backward.graph, backward.leaves, targets)
        if known is not None:
            plans.remove(known)
            planner.transparent = known.transparent
        if outer_plan is None:
            if backward.stack.lacks_source:
                label_terms(None, backward.stack)
            plan = planner.for_loss(backward.stack, backward.arguments.accumulate_grad)
        else:
            results = results_behind(backward.arguments.grad_outputs)
            plan = planner.for_nested(outer_plan, outer_node, results, backward.arguments.accumulate_grad)
        plan.signature = signature
        plans.insert(0, plan)
        self._trim(plans)
        if len(plans) > FEWEST_FORMS:
            self._untried.add(plan)
            self._trim_untried()
        return plan

    def _trim_untried(self) -> None:
        """Where forms never recur, as in a random mix of tasks, each line would otherwise fill a cache of its own."""
        if len(self._untried) <= MOST_UNTRIED:
            return
        for plans in self._plans.values():  # the line that has been idle longest comes first
            newest = next((plan for plan in plans if plan in self._untried), None)
            if newest is not None:  # the older ones stay, so that forms which come round in turn get their second use
                plans.remove(newest)
                self._untried.discard(newest)
                return

    def _trim(self, plans: list[Plan]) -> None:
        self._untried.difference_update(plans[MOST_FORMS:])
        del plans[MOST_FORMS:]
        while len(plans) > FEWEST_FORMS and sum(len(plan.masks) for plan in plans) > MOST_NODES:
            self._untried.discard(plans.pop())
        if len(self._plans) > MOST_LINES:
            self._plans.popitem(last=False)


def _fits(plan: Plan, graph: Graph) -> bool:
    return all(choices_of(graph.nodes[number]) == choices for number, choices in plan.choices.items())
