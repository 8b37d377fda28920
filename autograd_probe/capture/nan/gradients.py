"""NaN and infinity in gradients: checked in each backward, and reported at the step that finds them."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Container, Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from autograd_probe import events
from autograd_probe.capture import internals
from autograd_probe.capture.guard import Part
from autograd_probe.capture.nan import finite
from autograd_probe.capture.nan.origins import Watch, plan_checks
from autograd_probe.capture.nan.watches import MOST_WATCHES, Watches

if TYPE_CHECKING:
    from autograd_probe.capture.backward.runs import Run

_TOO_MANY = events.Limit(f"the origin of a NaN is followed through only {MOST_WATCHES} backwards before a step")


class NonfiniteGradients(Part):
    def setup(self) -> None:
        self.watches = Watches()
        self.is_spoiled = False  # non-finite values have been reported, or are in the weights already
        self._are_checked = True  # each gradient was finite after its backward, and none has been changed since

    def watch(self, run: Run) -> None:
        assert run.graph and run.plan
        if not self.is_spoiled and run.outer is None:
            self.recorder.nan_losses.check_loss(run)
        if self.is_spoiled:
            return
        graph, plan = run.graph, run.plan
        if plan.checks is None:
            plan.checks = plan_checks(graph, plan.runs)
        watch = run.watch = Watch(plan.checks)
        if run.outer and run.outer.watch:
            run.outer.watch.nested[run.outer.running_node()] = watch
        nodes, hook = graph.nodes, self._hook
        run.hooks = [
            nodes[number].register_hook(functools.partial(hook, watch, number, positions))
            for number, positions in plan.checks.hooked.items()
        ]

    def _hook(
        self,
        watch: Watch,
        number: int,
        positions: tuple[int, ...],
        results: tuple[Tensor | None, ...],
        incoming: tuple[Tensor | None, ...],
    ) -> None:
        try:
            with internals.unobserved():
                if len(positions) == 1 and finite.is_plainly_finite(results[positions[0]]):
                    return
                outcome = finite.check([results[position] for position in positions])
                if outcome is not True:
                    watch.results[number] = finite.check(incoming), outcome
        except Exception as error:
            self.recorder.fault(error)

    def check_deposits(self, run: Run, grads: list[Tensor | None]) -> None:
        """Now, since clipping would spread a NaN to all gradients and hide where it came from."""
        if run.watch is None:
            return
        present = [grad for grad in grads if grad is not None]
        if finite.are_plainly_finite(present):
            self._are_checked &= len(present) == len(grads)  # FSDP moves them elsewhere
        else:
            self._are_checked = False
            self._keep(run, grads, self.recorder.gradients.reading, self.watches.spoiled)

    def check_results(self, run: Run, results: Sequence[Tensor | None]) -> None:
        """Those of grad(), which may yet become a `.grad` or an update."""
        assert run.graph and run.mark
        if run.watch and not finite.are_plainly_finite([result for result in results if result is not None]):
            by_input = dict(zip(map(id, run.inputs), results, strict=False))
            self._keep(run, [by_input.get(id(leaf)) for leaf in run.graph.variables], run.mark.event.reading, ())

    def _keep(
        self, run: Run, grads: list[Tensor | None], reading: events.Reading, spoiled: Container[events.Parameter]
    ) -> None:
        """`grads` has an entry for each of the graph's variables. Those that were spoiled before are no evidence."""
        assert run.watch and run.graph and run.plan and run.mark
        graph, watch = run.graph, run.watch
        present = [
            (number, leaf.record, grad)
            for number, leaf, grad, shares in zip(graph.accumulators, run.leaves, grads, run.plan.groups, strict=True)
            if shares and grad is not None and leaf.record and leaf.record not in spoiled
        ]
        checks = finite.check_each([grad for _, _, grad in present])
        watch.leaves = {number: (record, check) for (number, record, _), check in zip(present, checks, strict=True)}
        watch.seeds = finite.check(run.seeds)
        if run.mark.event.watched:
            watch.tampered = {number for number, op in enumerate(graph.ops) if op and op.watchers}
            hooked = map(internals.has_gradient_hooks, graph.variables)
            watch.tampered.update(itertools.compress(graph.accumulators, hooked))
        self.watches.add(watch, reading, run.accumulates)

    def note_change(self) -> None:
        """Something other than a backward has changed a gradient."""
        self._are_checked = False

    def check_gradients(self, records: list[events.Parameter], found: Sequence[Tensor | None], skipped: bool) -> None:
        if self.is_spoiled or (self._are_checked and self.recorder.gradients.holding.issuperset(records)):
            return
        grads, losses = [grad for grad in found if grad is not None], self.recorder.nan_losses
        unread = losses.unread()
        are_finite = (not unread and finite.are_plainly_finite(grads)) or finite.read(finite.check([*grads, *unread]))
        losses.settle(are_finite)
        pairs = () if are_finite else zip(records, grads, strict=True)
        bad = [record for record, grad in pairs if not finite.read(finite.check([grad]))]
        if bad and not self.is_spoiled:
            origin = self.watches.origin_of(bad)
            if origin is None and self.watches.has_overflowed:
                self.recorder.emit(_TOO_MANY)
            self.recorder.emit(events.NonfiniteGradient(bad, *(origin or (None, ""))))
            self.is_spoiled = not skipped
        elif not bad:
            self.watches.release(records)

    def end_iteration(self) -> None:
        gradients = self.recorder.gradients
        self._are_checked |= gradients.holding <= gradients.stepped and not self.watches.spoiled
        self.watches.end_iteration()


internals.hide_from_compiler(NonfiniteGradients._hook.__code__, callees_too=True)
