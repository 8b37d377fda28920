"""NaN and infinity: in losses, in the gradients that a step finds, and where they began."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from autograd_probe import events
from autograd_probe.capture import internals
from autograd_probe.capture.guard import Part, guarded
from autograd_probe.capture.nan import finite
from autograd_probe.capture.nan.finite import Check
from autograd_probe.capture.nan.origins import Watch, origin_of, plan_checks
from autograd_probe.capture.records import Op
from autograd_probe.source.holders import holders_of
from autograd_probe.source.syntax import text_at

if TYPE_CHECKING:
    from autograd_probe.capture.backward.runs import Run
    from autograd_probe.capture.forward.operations import Call

MOST_WATCHES = 64


class Nonfinite(Part):
    def setup(self) -> None:
        self._watches: collections.deque[Watch] = collections.deque(maxlen=MOST_WATCHES)
        self._spoiled = False  # non-finite values have been reported, or are in the weights already
        self._are_checked = True  # each gradient was finite after its backward, and none has been changed since
        self._in_forward: events.NonfiniteLoss | None = None

    # The forward

    def check_value(self, op: Op, value: Tensor) -> None:
        if type(value) is Tensor and value.is_floating_point():
            with internals.undispatched():
                if value.is_cpu and value.numel() == 1 and not value.is_sparse:
                    op.finite = math.isfinite(value.item())
                else:
                    op.finite = finite.check([value])

    def follow_forward(self, call: Call, op: Op | None, outputs: list[Tensor]) -> None:
        """With deep=True. A NaN has its own origin, since an infinity may have been meant, as in a mask."""
        if self._spoiled or finite.read(finite.check(outputs)) or "empty" in call.kind.name:
            return
        trace = op or self.tensors.without_history(outputs[0])
        has_nan = any(map(finite.has_nan, outputs))
        earlier = [source.origin for source in call.traces if source.origin and (source.origin[1] or not has_nan)]
        module = self.thread.module.name if self.thread.module else ""
        origin = earlier[0] if earlier else (events.Operation(call.stack, call.kind.name, module), has_nan)
        if trace is not None:
            trace.origin = origin
        if op is not None and op.scalar and (has_nan or op.kind.is_criterion):
            names = [holder.name for holder in sorted(holders_of(call.stack), key=lambda holder: holder.rank)]
            if self._in_forward is None or (names and not self._in_forward.terms[0].spelled):
                term = events.Term(names[0] if names else text_at(call.stack.user) or op.name, call.stack)
                term.spelled = names[0] if names else ""
                self._in_forward = events.NonfiniteLoss([term], None, origin[0])

    @guarded
    def finish(self) -> None:
        """The block ends."""
        self._read_losses()
        if self._in_forward is not None and not self._spoiled:
            self.recorder.emit(self._in_forward)
        self._in_forward = None
        self._watches.clear()

    # The backward

    def watch(self, run: Run) -> None:
        assert run.graph and run.plan and run.mark
        if self._spoiled:
            return
        graph, plan = run.graph, run.plan
        if plan.checks is None:
            plan.checks = plan_checks(graph, plan.runs)
        watch = Watch(plan.checks)
        if run.outer is None:
            self._in_forward = None
            self._check_loss(run, watch)
        self._watches.append(watch)
        run.watch = watch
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

    def _check_loss(self, run: Run, watch: Watch) -> None:
        assert run.graph and run.plan and run.mark
        ops = run.graph.ops
        if all((op := ops[root]) and op.scalar and op.finite is True for root in run.graph.roots):
            return
        # A scaler's product may overflow while the loss is fine.
        values = {
            term: [op for n in numbers if (op := ops[n]) and op.stack and not op.stack.passes("grad_scaler.py")]
            for term, numbers in run.plan.values.items()
        }
        roots = [values[root][0].finite for root in run.plan.flow.roots if values[root] and values[root][0].scalar]
        roots = roots or [
            finite.check([output for output in run.outputs if isinstance(output, Tensor) and output.dim() == 0])
        ]
        if all(check is True for check in roots):
            return
        checks = {term: [op.finite for op in found] for term, found in values.items()}
        origin = next((op.origin[0] for found in values.values() for op in found if op.origin), None)
        if any(check is False for check in roots):
            pairs = zip(run.graph.variables, run.leaves, strict=True)
            weights = [variable for variable, leaf in pairs if leaf.record and not leaf.record.is_input]
            self._report_loss(run.mark.event, checks, origin, weights)
        else:
            watch.loss = torch.stack([c for c in roots if isinstance(c, Tensor)]).sum(), run.mark.event, checks, origin

    def _report_loss(
        self,
        event: events.Backward,
        checks: dict[events.Term, list[Check]],
        origin: events.Operation | None,
        weights: list[Tensor],
    ) -> None:
        if all(finite.read(finite.check([weight])) for weight in weights):
            bad = {term for term, found in checks.items() if not all(map(finite.read, found))} or set(event.flow.roots)
            finest = [term for term in checks if term in bad and bad.isdisjoint(term.parts)]
            self.recorder.emit(events.NonfiniteLoss(finest, event.stack, origin))
        self._spoiled = True

    def _read_losses(self) -> None:
        for watch in self._watches:
            if watch.loss is not None and not self._spoiled and not finite.read(watch.loss[0]):
                self._report_loss(*watch.loss[1:], [])
            watch.loss = None

    def check_deposits(self, run: Run, found: list[Tensor | None]) -> None:
        """Now, since clipping would spread a NaN to all gradients and hide where it came from."""
        if run.watch is None or run.graph is None:
            return
        entries = zip(run.graph.accumulators, run.leaves, run.graph.variables, strict=True)
        grads = [grad for grad in found if grad is not None]
        if finite.are_plainly_finite(grads):
            self._are_checked &= len(grads) == len(found)  # FSDP moves them elsewhere
            return
        self._are_checked = False
        present = [
            (number, leaf.record, tensor.grad)
            for number, leaf, tensor in entries
            if leaf.record and tensor.grad is not None
        ]
        results = finite.check_each([grad for _, _, grad in present])
        run.watch.leaves = {
            number: (record, result) for (number, record, _), result in zip(present, results, strict=True)
        }

    def note_change(self) -> None:
        """Something other than a backward has changed a gradient."""
        self._are_checked = False

    # The step

    def check_gradients(self, records: list[events.Parameter], found: Sequence[Tensor | None], skipped: bool) -> None:
        if self._spoiled or (self._are_checked and self.recorder.gradients.holding.issuperset(records)):
            return
        grads = [grad for grad in found if grad is not None]
        losses = [watch.loss[0] for watch in self._watches if watch.loss]
        if finite.are_plainly_finite(grads) and not losses or finite.read(finite.check([*grads, *losses])):
            for watch in self._watches:
                watch.loss = None
            return
        self._read_losses()
        bad = [record for record, grad in zip(records, grads, strict=True) if not finite.read(finite.check([grad]))]
        if bad and not self._spoiled:
            origins = (origin for watch in reversed(self._watches) if (origin := origin_of(watch, bad)))
            self.recorder.emit(events.NonfiniteGradient(bad, *next(origins, (None, ""))))
            self._spoiled = not skipped

    def forget(self) -> None:
        """An iteration has ended. A slower optimizer may still step on its gradients."""
        kept = [watch for watch in self._watches if any(check is False for _, check in watch.leaves.values())]
        recent = list(self._watches)[-4:]
        self._are_checked |= not self.recorder.gradients.holding - self.recorder.gradients.stepped and not kept
        self._watches.clear()
        self._watches.extend(dict.fromkeys([*kept[-4:], *recent]))


internals.hide_from_compiler(Nonfinite._hook.__code__, callees_too=True)
