"""NaN and infinity in gradients: checked in each backward, and reported at the step that finds them."""

from __future__ import annotations

import functools
from collections.abc import Sequence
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

    def check_deposits(self, run: Run, found: list[Tensor | None]) -> None:
        """Now, since clipping would spread a NaN to all gradients and hide where it came from."""
        if run.watch is None or run.graph is None or run.plan is None:
            return
        grads = [grad for grad in found if grad is not None]
        if finite.are_plainly_finite(grads):
            self._are_checked &= len(grads) == len(found)  # FSDP moves them elsewhere
            return
        self._are_checked = False
        present = [
            (number, leaf.record, grad)
            for number, leaf, grad, shares in zip(
                run.graph.accumulators, run.leaves, found, run.plan.groups, strict=True
            )
            if shares and grad is not None and leaf.record and leaf.record not in self.watches.spoiled
        ]
        checks = finite.check_each([grad for _, _, grad in present])
        run.watch.leaves = {number: (record, check) for (number, record, _), check in zip(present, checks, strict=True)}
        run.watch.seeds = finite.check(run.seeds)
        self.watches.add(run.watch)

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
