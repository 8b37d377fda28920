"""Looks for NaN and infinity in gradients. It gathers evidence in each backward, and reports at the step."""

from __future__ import annotations

import functools
import itertools
import math
import weakref
from collections.abc import Callable, Sequence

from torch import Tensor

from autograd_probe import events
from autograd_probe.capture.checks.check import Check
from autograd_probe.capture.checks.nan_evidence import MOST_BACKWARDS, KeptEvidence
from autograd_probe.capture.checks.nan_origins import Evidence, NodeChecks, plan_checks
from autograd_probe.capture.checks.own_gradients import OwnGradients
from autograd_probe.capture.internals.compilers import hide_from_compiler
from autograd_probe.capture.internals.devices import is_capturing
from autograd_probe.capture.internals.distributed import has_other_ranks
from autograd_probe.capture.internals.tensors import has_gradient_hooks, no_torch_function
from autograd_probe.capture.state.cpu_values import is_plainly_finite
from autograd_probe.capture.state.deposits import Stamp, has_none, stamp_of
from autograd_probe.capture.state.plan import Plan
from autograd_probe.capture.state.provenance import next_serial
from autograd_probe.capture.state.readout import Finite, Readout, is_finite
from autograd_probe.capture.state.running import RunningBackward, Update
from autograd_probe.capture.tracking.finite_values import FiniteValues
from autograd_probe.capture.tracking.gradients import Change, Gradients
from autograd_probe.source.lines import TorchPart

_TOO_MANY = events.Limit(f"the origin of a NaN is followed through only {MOST_BACKWARDS} backwards before a step")


class NonfiniteGradients(Check):
    values: FiniteValues
    gradients: Gradients
    readout: Readout
    own: OwnGradients

    def setup(self) -> None:
        self._node_checks: weakref.WeakKeyDictionary[Plan, NodeChecks] = weakref.WeakKeyDictionary()
        self._gathering: weakref.WeakKeyDictionary[events.Backward, Evidence] = weakref.WeakKeyDictionary()
        self._kept = KeptEvidence()
        self._are_checked = True  # each gradient was finite after its backward, and none has been changed since
        # What the latest backward asked a device about each `.grad`, with the address and version that this had then
        self._asked: dict[events.Parameter, tuple[Stamp, Finite]] = {}
        self._was_watched = False  # a backward has had its gradients joined with those of other ranks
        self._is_sharded = False  # a NaN of that backward may have gone to another rank's shard alone
        self._made_one = False  # in this iteration, a backward left a spoiled gradient...
        self._was_given_one = False  # ...and had begun with one
        self._stepped_early: dict[events.Parameter, Finite] = {}  # in a hook, which may clear the gradient too
        self._postponed: list[Callable[[], None]] = []
        self.gradients.followers.append(self._follow)

    def inherit(self, earlier: NonfiniteGradients) -> None:
        self._node_checks = earlier._node_checks

    def before_backward(self, backward: RunningBackward) -> None:
        if self.values.is_spoiled or is_capturing():
            return
        checks = self._node_checks.get(backward.plan)
        if checks is None:
            checks = self._node_checks[backward.plan] = plan_checks(backward.graph, backward.plan.executed)
        evidence = self._gathering[backward.event] = Evidence(checks, passed_from=backward.passed_from)
        outer = backward.outer
        if outer is not None and outer.is_read and outer.event in self._gathering:
            self._gathering[outer.event].nested[outer.running_node()] = evidence
        own = self.own.watch(backward)
        if own is not None:
            evidence.leaves = own
            evidence.is_watched = self._was_watched = True
            self._is_sharded = self.own.is_sharded(backward)
        nodes = backward.graph.nodes
        hook = self._hook
        backward.node_hooks += [
            nodes[number].register_hook(functools.partial(hook, evidence, number, positions))
            for number, positions in checks.hooked.items()
        ]

    def _hook(
        self,
        evidence: Evidence,
        number: int,
        positions: tuple[int, ...],
        grad_inputs: tuple[Tensor | None, ...],
        grad_outputs: tuple[Tensor | None, ...],
    ) -> None:
        """Check what a node has computed, and only if that may be spoiled, what it was given."""
        try:
            with no_torch_function():
                for position in positions:
                    if not is_plainly_finite(grad_inputs[position]):
                        break
                else:
                    return
                went = self.readout.finite([grad_inputs[position] for position in positions])
                if went is not True:
                    evidence.results[number] = self.readout.finite(grad_outputs, if_unread=math.nan), went
        except Exception as error:
            self.context.fault(error)

    def after_backward(self, backward: RunningBackward) -> None:
        """Check the gradients now, since clipping would spread a NaN to all of them and hide where it came from."""
        evidence = self._gathering.pop(backward.event, None)
        if evidence is not None:
            self._weigh(backward, evidence)
        if backward.outer is None:
            postponed, self._postponed = self._postponed, []
            self._stepped_early = {}
            for callback in postponed:
                self.readout.later(callback)

    def _when_evidence_is_in(self, callback: Callable[..., None], *arguments: object) -> None:
        """An update inside a gradient hook comes before the end of the backward that explains it."""
        if self.context.backwards:
            self._postponed.append(functools.partial(callback, *arguments))
        else:
            self.readout.later(callback, *arguments)

    def _weigh(self, backward: RunningBackward, evidence: Evidence) -> None:
        graph, accumulates = backward.graph, backward.arguments.accumulate_grad
        grads = backward.grads
        reading = self.gradients.reading
        if not accumulates:  # what grad() returns may yet become a `.grad` or an update
            by_input = dict(zip(map(id, backward.arguments.inputs), backward.results, strict=False))
            grads = [by_input.get(id(variable)) for variable in graph.variables]
            reading = backward.event.reading
        if evidence.is_watched:  # `.grad` no longer shows what this rank computed
            self._are_checked = False
            self._asked = {}
            self._conclude(backward, evidence, [answer for _, answer in evidence.leaves.values()], reading)
            return
        answers = self.readout.finite_each(grads)
        if accumulates and (answers is not None or has_none(grads)):  # a hook may have moved gradients elsewhere
            self._are_checked = False
        if self._stepped_early:
            for number, leaf in zip(graph.accumulators, backward.leaves, strict=True):
                if leaf.record in self._stepped_early:
                    evidence.leaves[number] = leaf.record, self._stepped_early[leaf.record]
        if answers is None:
            if evidence.leaves:
                self._conclude(backward, evidence, list(self._stepped_early.values()), reading)
            return
        variables = zip(graph.accumulators, backward.leaves, grads, answers, backward.plan.groups, strict=True)
        for number, leaf, grad, answer, shares in variables:
            if shares and grad is not None and leaf.record:
                evidence.leaves[number] = leaf.record, answer
        if accumulates:
            entries = zip(backward.leaves, grads, answers, strict=True)
            asked = [(leaf.record, grad, answer) for leaf, grad, answer in entries if not isinstance(answer, bool)]
            self._asked = {record: (stamp_of(grad), answer) for record, grad, answer in asked if record}
        self._conclude(backward, evidence, [*answers, *self._stepped_early.values()], reading)

    def _conclude(
        self, backward: RunningBackward, evidence: Evidence, answers: list[Finite], reading: events.Reading
    ) -> None:
        graph = backward.graph
        seeds = backward.arguments.grad_outputs
        if self._stepped_early:  # a device has no batch left that a loss's own seed of 1 could join
            seeds = tuple(seed for seed in seeds if seed is not None and seed.numel() > 1)
        evidence.seeds = self.readout.finite(seeds)
        if backward.event.watched:
            evidence.tampered = {number for number, op in enumerate(graph.ops) if op and op.observers}
            evidence.tampered.update(itertools.compress(graph.accumulators, map(has_gradient_hooks, graph.variables)))
        self.readout.later(self._keep, evidence, answers, reading, backward.arguments.accumulate_grad)

    def _keep(self, evidence: Evidence, answers: list[Finite], reading: events.Reading, accumulates: bool) -> None:
        if all(map(is_finite, answers)):
            evidence.leaves = {}
            return
        self._was_given_one |= not self._made_one and not is_finite(evidence.seeds)
        self._made_one = True
        if accumulates:  # a gradient that was spoiled before is no evidence
            spoiled = self._kept.spoiled
            evidence.leaves = {number: entry for number, entry in evidence.leaves.items() if entry[0] not in spoiled}
        self._kept.add(evidence, reading, accumulates)

    def _follow(self, change: Change) -> None:
        """Keep the evidence in line with what happens to `.grad` between backward and step."""
        if isinstance(change, events.Assigned):
            self.readout.later(self._kept.assign, change.parameter, change.ingredients, change.adds, next_serial())
        else:
            self.readout.later(self._kept.release, change.parameters, next_serial())
        self._are_checked &= isinstance(change, events.Cleared)
        if isinstance(change, events.Assigned):
            self._asked.pop(change.parameter, None)

    def before_step(self, update: Update) -> None:
        step = update.event
        is_in_doubt = self.gradients.was_touched or not self._are_checked
        if not self.values.is_spoiled and (is_in_doubt or not self.gradients.holding.issuperset(step.parameters)):
            answers = self._ask_at_step(update)
            if answers is not None and self.context.backwards:
                self._stepped_early.update(zip(step.parameters, answers, strict=True))
            self._when_evidence_is_in(self._judge, step, step.parameters, answers)

    def _ask_at_step(self, update: Update) -> list[Finite] | None:
        """Spare a device a second pass over gradients that are still as the latest backward left them."""
        earlier = [self._asked.pop(parameter, (None, True)) for parameter in update.event.parameters]
        pairs = zip(earlier, update.grads, strict=True)
        if not self.gradients.was_touched and all(stamp == stamp_of(grad) for (stamp, _), grad in pairs):
            return [answer for _, answer in earlier]
        return self.readout.finite_each(update.grads)

    def after_hand_update(self, update: events.HandUpdate, value: Tensor) -> None:
        self._are_checked = False
        self._when_evidence_is_in(self._kept.assign, update.parameter, update.ingredients, True, update.serial)
        if not self.values.is_spoiled:
            self._when_evidence_is_in(self._judge, update, [update.parameter], [self.readout.finite([value])])

    def _judge(
        self,
        update: events.Step | events.HandUpdate,
        parameters: Sequence[events.Parameter],
        answers: list[Finite] | None,
    ) -> None:
        if self.values.is_spoiled:
            return
        pairs = zip(parameters, answers or (), strict=False)
        spoiled = [parameter for parameter, answer in pairs if not is_finite(answer)]
        if not spoiled and self._is_sharded and isinstance(update, events.Step) and not self.gradients.was_touched:
            spoiled = [each for each in (*parameters, *update.elsewhere) if each in self._kept.spoiled]
        if not spoiled:
            self._kept.release(parameters, update.serial)
            return
        pieces = [piece for piece, flat in self.tensors.flat_of.items() if flat in spoiled]
        origin = self._kept.origin_of([*spoiled, *pieces])
        if origin is None and self._kept.has_overflowed:
            self.context.emit(_TOO_MANY)
        # After an update by hand, those of the other parameters are still to come.
        self.values.is_spoiled = isinstance(update, events.Step) and not update.skipped
        event = events.NonfiniteGradient(update, spoiled, *(origin or (None, "")))
        if has_other_ranks():
            event.other_rank = self._other_rank(event.origin)
        self.context.emit(event)

    def _other_rank(self, origin: events.Operation | None) -> str:
        """Say how well it is known that the NaN came from another rank."""
        if origin is not None:
            return "probable" if TorchPart.DISTRIBUTED in origin.stack.line.code.torch_parts else ""
        if self._made_one or self._kept.spoiled:
            return "probable" if self._was_given_one else "possible"
        if self.gradients.was_exchanged:  # by the program's own code, which may also have changed the gradients
            return "probable"
        if self._was_watched:
            return "probable" if self.gradients.was_touched else "seen"
        return "possible"

    def _end_evidence(self) -> None:
        self._kept.end_iteration()
        self._made_one = self._was_given_one = False

    def end_iteration(self) -> None:
        if self.gradients.holding <= self.gradients.stepped and not self._kept.spoiled:
            self._are_checked = True
            self.gradients.was_touched = False
        self._asked = {}
        self.readout.later(self._end_evidence)


hide_from_compiler(NonfiniteGradients._hook.__code__, callees_too=True)
