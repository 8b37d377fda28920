"""NaN and infinity in the forward: in a loss and its terms, and with deep=True in any operation."""

from __future__ import annotations

import collections
import math
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from autograd_probe import events
from autograd_probe.capture import internals
from autograd_probe.capture.guard import Part, guarded
from autograd_probe.capture.nan import finite
from autograd_probe.capture.nan.finite import Check
from autograd_probe.capture.nan.watches import MOST_WATCHES
from autograd_probe.capture.records import Op
from autograd_probe.source.holders import ranked_holders
from autograd_probe.source.syntax import text_at

if TYPE_CHECKING:
    from autograd_probe.capture.backward.runs import Run
    from autograd_probe.capture.forward.operations import Call


class _Loss(NamedTuple):
    backward: events.Backward
    terms: dict[events.Term, list[Check]]
    origin: events.Operation | None


class NonfiniteLosses(Part):
    def setup(self) -> None:
        self._unread: collections.deque[tuple[Tensor, _Loss]] = collections.deque(maxlen=MOST_WATCHES)  # on the device
        self._in_forward: events.NonfiniteLoss | None = None  # to be told if no backward follows

    def check_value(self, op: Op, value: Tensor) -> None:
        if type(value) is Tensor and value.is_floating_point():
            with internals.undispatched():
                if value.is_cpu and value.numel() == 1 and not value.is_sparse:
                    op.finite = math.isfinite(value.item())
                else:
                    op.finite = finite.check([value])

    def follow_forward(self, call: Call, op: Op | None, outputs: list[Tensor]) -> None:
        """With deep=True. A NaN has its own origin, since an infinity may have been meant, as in a mask."""
        if self.recorder.nan_gradients.is_spoiled or finite.read(finite.check(outputs)) or "empty" in call.kind.name:
            return
        trace = op or self.tensors.without_history(outputs[0])
        has_nan = any(map(finite.has_nan, outputs))
        earlier = [source.origin for source in call.traces if source.origin and (source.origin[1] or not has_nan)]
        origin = earlier[0] if earlier else (events.Operation(call.stack, call.kind.name, self.thread.path), has_nan)
        if trace is not None:
            trace.origin = origin
        if op is not None and op.scalar and (has_nan or op.kind.is_criterion):
            name = next((holder.name for holder in ranked_holders(call.stack)), "")
            if self._in_forward is None or (name and not self._in_forward.terms[0].spelled):
                term = events.Term(name or text_at(call.stack.user) or op.name, call.stack, spelled=name)
                self._in_forward = events.NonfiniteLoss([term], None, origin[0])

    def check_loss(self, run: Run) -> None:
        assert run.graph and run.plan and run.mark
        self._in_forward = None
        ops = run.graph.ops
        if all((op := ops[root]) and op.scalar and op.finite is True for root in run.graph.roots):
            return
        # A scaler's product may overflow while the loss is fine.
        values = {
            term: [op for number in numbers if (op := ops[number]) and op.stack and not op.is_scaling]
            for term, numbers in run.plan.values.items()
        }
        roots = [values[root][0].finite for root in run.plan.flow.roots if values[root] and values[root][0].scalar]
        if not roots:
            roots = [finite.check(output for output in run.outputs if isinstance(output, Tensor) and not output.dim())]
        if all(check is True for check in roots):
            return
        origin = next((op.origin[0] for found in values.values() for op in found if op.origin), None)
        loss = _Loss(run.mark.event, {term: [op.finite for op in found] for term, found in values.items()}, origin)
        if any(check is False for check in roots):
            pairs = zip(run.graph.variables, run.leaves, strict=True)
            self._report(loss, [variable for variable, leaf in pairs if leaf.record and not leaf.record.is_input])
        else:
            self._unread.append((torch.stack([check for check in roots if isinstance(check, Tensor)]).sum(), loss))

    def unread(self) -> list[Tensor]:
        """To be read along with the gradients, so that a step waits for the device once."""
        return [check for check, _ in self._unread]

    def settle(self, are_finite: bool) -> None:
        """`are_finite` says that the unread ones are known to be."""
        while self._unread:
            check, loss = self._unread.popleft()
            if not (are_finite or self.recorder.nan_gradients.is_spoiled or finite.read(check)):
                self._report(loss, [])

    @guarded
    def end_block(self) -> None:
        self.settle(are_finite=False)
        if self._in_forward is not None and not self.recorder.nan_gradients.is_spoiled:
            self.recorder.emit(self._in_forward)
        self._in_forward = None

    def _report(self, loss: _Loss, weights: list[Tensor]) -> None:
        if finite.read(finite.check(weights)):
            bad = {term for term, checks in loss.terms.items() if not all(map(finite.read, checks))}
            bad = bad or set(loss.backward.flow.roots)
            finest = [term for term in loss.terms if term in bad and bad.isdisjoint(term.parts)]
            self.recorder.emit(events.NonfiniteLoss(finest, loss.backward.stack, loss.origin))
        self.recorder.nan_gradients.is_spoiled = True
