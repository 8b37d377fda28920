"""NaN and infinity: in losses, in the gradients that a step finds, and where they began.

On the CPU a check is read at once. On an accelerator its result stays on the device until the next step.
"""

from __future__ import annotations

import cmath
import collections
import functools
import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeGuard

import torch
from torch import Tensor

from autograd_probe import events
from autograd_probe.capture import internals
from autograd_probe.capture.graph import Graph
from autograd_probe.capture.guard import Part, guarded
from autograd_probe.capture.records import Op
from autograd_probe.source.holders import holders_of
from autograd_probe.source.syntax import text_at

if TYPE_CHECKING:
    from autograd_probe.capture.backward import Run
    from autograd_probe.capture.flow import Plan
    from autograd_probe.capture.operations import Call

# These only move, drop or add up gradient.
_ROUTING = frozenset(
    [
        "Add",
        "Sub",
        "Rsub",
        "Neg",
        "Sum",
        "Mean",
        "T",
        "Transpose",
        "Permute",
        "View",
        "UnsafeView",
        "Reshape",
        "ReshapeAlias",
        "Squeeze",
        "Unsqueeze",
        "Expand",
        "Clone",
        "Alias",
        "Select",
        "Slice",
        "Split",
        "SplitWithSizes",
        "UnsafeSplit",
        "Unbind",
        "Cat",
        "Stack",
        "Index",
        "IndexSelect",
        "Gather",
        "AsStrided",
        "Repeat",
        "Flip",
        "Roll",
        "Where",
        "MaskedFill",
        "Relu",
        "Threshold",
        "Hardtanh",
        "Clamp",
        "MaxPool2DWithIndices",
        "AvgPool2D",
        "AdaptiveAvgPool2D",
        "ConstantPadNd",
        "Embedding",
    ]
)
# Of these, only the gradient for the input is checked. The step checks those for the parameters anyway.
_LAYERS = frozenset({"Addmm", "Mm", "Convolution", "NativeLayerNorm", "NativeBatchNorm", "CudnnBatchNorm"})
MOST_WATCHES = 64
SMALL = 8192  # numbers, up to which copying a gradient costs less than a call of its own

Check = bool | Tensor  # whether all is finite; or a number on the device that is finite if all is


@dataclass(eq=False)
class Checks:
    """What to check in graphs of one form."""

    hooked: list[tuple[int, tuple[int, ...]]]  # nodes, and which of their results
    order: list[int]
    children: list[list[int]]
    suspects: dict[int, tuple[events.Operation | None, str]]  # every node that can be an origin
    parameters: dict[events.Parameter, int]


@dataclass(eq=False)
class Watch:
    """One backward's results."""

    checks: Checks
    results: dict[int, tuple[Check, Check]] = field(default_factory=dict)  # of what came in, and what went out
    loss: tuple[Tensor, events.Backward, dict[events.Term, list[Check]]] | None = None


class Nonfinite(Part):
    def setup(self) -> None:
        self._watches: collections.deque[Watch] = collections.deque(maxlen=MOST_WATCHES)
        self._spoiled = False  # non-finite values have been reported, or are in the weights already
        self._in_forward: events.NonfiniteLoss | None = None

    # The forward

    def check_value(self, op: Op, value: Tensor) -> None:
        if type(value) is Tensor and value.is_floating_point():
            with internals.undispatched():
                if value.is_cpu and value.numel() == 1 and not value.is_sparse:
                    op.finite = math.isfinite(value.item())
                else:
                    op.finite = _check([value])

    def follow_forward(self, call: Call, op: Op | None, outputs: list[Tensor]) -> None:
        """With deep=True. A NaN has its own origin, since an infinity may have been meant, as in a mask."""
        if self._spoiled or _read(_check(outputs)) or "empty" in call.kind.name:
            return
        trace = op or self.tensors.without_history(outputs[0])
        has_nan = any(map(_has_nan, outputs))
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
            plan.checks = _plan_checks(graph, plan, run)
        watch = Watch(plan.checks)
        if run.outer is None:
            self._in_forward = None
            self._check_loss(run, watch)
        self._watches.append(watch)
        nodes, hook = graph.nodes, self._hook
        run.hooks = [
            nodes[number].register_hook(functools.partial(hook, watch, number, positions))
            for number, positions in plan.checks.hooked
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
                result = results[positions[0]]
                if len(positions) == 1 and _is_plain(result) and _sum_is_finite(result):
                    return
                outcome = _check([results[position] for position in positions])
                if outcome is not True:
                    watch.results[number] = _check(incoming), outcome
        except Exception as error:
            if "Batching rule" not in str(error):  # batched gradients can't be read, and no step applies them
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
            _check([output for output in run.outputs if isinstance(output, Tensor) and output.dim() == 0])
        ]
        if all(check is True for check in roots):
            return
        checks = {term: [op.finite for op in found] for term, found in values.items()}
        if any(check is False for check in roots):
            pairs = zip(run.graph.variables, run.leaves, strict=True)
            weights = [variable for variable, leaf in pairs if leaf.record and not leaf.record.is_input]
            origins = [op.origin[0] for found in values.values() for op in found if op.origin]
            self._report_loss(run.mark.event, checks, next(iter(origins), None), weights)
        else:
            watch.loss = torch.stack([c for c in roots if isinstance(c, Tensor)]).sum(), run.mark.event, checks

    def _report_loss(
        self,
        event: events.Backward,
        checks: dict[events.Term, list[Check]],
        origin: events.Operation | None,
        weights: list[Tensor],
    ) -> None:
        if all(_read(_check([weight])) for weight in weights):
            bad = {term for term, found in checks.items() if not all(map(_read, found))} or set(event.flow.roots)
            finest = [term for term in checks if term in bad and bad.isdisjoint(term.parts)]
            self.recorder.emit(events.NonfiniteLoss(finest, event.stack, origin))
        self._spoiled = True

    def _read_losses(self) -> None:
        for watch in self._watches:
            if watch.loss is not None and not self._spoiled and not _read(watch.loss[0]):
                self._report_loss(watch.loss[1], watch.loss[2], None, [])
            watch.loss = None

    # The step

    def check_gradients(self, records: list[events.Parameter], grads: list[Tensor], skipped: bool) -> None:
        if self._spoiled:
            return
        losses = [watch.loss[0] for watch in self._watches if watch.loss]
        small = [grad for grad in grads if _is_plain(grad) and grad.dtype is torch.float32 and grad.numel() <= SMALL]
        with internals.undispatched():
            joined = [internals.flattened(small)] if len(small) == len(grads) > 1 else grads
        if _read(_check([*joined, *losses])):
            for watch in self._watches:
                watch.loss = None
            return
        self._read_losses()
        bad = [record for record, grad in zip(records, grads, strict=True) if not _read(_check([grad]))]
        if bad and not self._spoiled:
            origins = (origin for watch in reversed(self._watches) if (origin := _origin(watch, bad)))
            self.recorder.emit(events.NonfiniteGradient(bad, *next(origins, (None, ""))))
            self._spoiled = not skipped

    def forget(self) -> None:
        """An iteration has ended. A slower optimizer may still step on its gradients."""
        kept = [watch for watch in self._watches if any(check is False for _, check in watch.results.values())]
        recent = list(self._watches)[-4:]
        self._watches.clear()
        self._watches.extend(dict.fromkeys([*kept[-4:], *recent]))


internals.hide_from_compiler(Nonfinite._hook.__code__, callees_too=True)


def _plan_checks(graph: Graph, plan: Plan, run: Run) -> Checks:
    names = [graph.name_of(number) for number in range(len(graph.nodes))]
    suspects = {
        n: (op.described() if (op := graph.ops[n]) else None, names[n]) for n in plan.runs if names[n] not in _ROUTING
    }
    to_leaf = [not children for children in graph.children]  # by nothing but routing
    leaves_op = [True] * len(names)  # before another suspect of its own operation gets the gradient
    for number in reversed(graph.order):
        children, op = graph.children[number], graph.ops[number]
        if children and number not in suspects:
            to_leaf[number] = all(to_leaf[child] for child in children)
            leaves_op[number] = any(graph.ops[c] is not op or (c not in suspects and leaves_op[c]) for c in children)
    hooked = []
    for number in suspects:
        positions = []
        for position, (node, _) in enumerate(graph.nodes[number].next_functions):
            child = graph.index.get(node)
            if child is None or (to_leaf[child] and names[number] in _LAYERS):
                continue
            inner = graph.ops[child] is graph.ops[number] and graph.ops[number] is not None
            if not inner or (child not in suspects and leaves_op[child]):
                positions.append(position)
        if positions:
            hooked.append((number, tuple(positions)))
    records = {leaf.record: number for number, leaf in zip(graph.accumulators, run.leaves, strict=True) if leaf.record}
    return Checks(hooked, graph.order, graph.children, suspects, records)


def _origin(watch: Watch, bad: list[events.Parameter]) -> tuple[events.Operation | None, str] | None:
    """Follow non-finite gradient down from where it began. A node whose results were finite has dropped it."""
    checks = watch.checks
    results = {number: tuple(map(_read, pair)) for number, pair in watch.results.items()}
    hooked = dict(checks.hooked)
    carried: dict[int, int] = {}
    unchecked: dict[int, set[int]] = collections.defaultdict(set)  # the suspects that hand a node gradient unchecked
    for number in checks.order:
        came_finite, went_finite = results.get(number, (True, True))
        origin = carried.get(number)
        if number in hooked and went_finite:
            origin = None
        elif number in hooked and (came_finite or origin is None):
            inside = [n for n in unchecked[number] if checks.suspects[n][0] and checks.suspects[number][0]]
            origin = number if came_finite else next(iter(inside), None)
        for child in checks.children[number]:
            if origin is not None:
                carried.setdefault(child, origin)
            if number in checks.suspects:
                unchecked[child] |= {number} if number not in hooked or checks.suspects[number][1] in _LAYERS else set()
            elif len(unchecked[child]) < 8:
                unchecked[child] |= unchecked[number]
    numbers = [checks.parameters[record] for record in bad if record in checks.parameters]
    for number in numbers:
        if number in carried:
            return checks.suspects[carried[number]]
    if not numbers or not all(went_finite for _, went_finite in results.values()):
        return None
    # All that was checked was finite, which leaves a layer's gradient for its own parameters.
    layers = {checks.suspects[n][0].stack: n for number in numbers for n in unchecked[number] if checks.suspects[n][0]}  # type: ignore[union-attr]
    return checks.suspects[next(iter(layers.values()))] if len(layers) == 1 else None


def _check(tensors: list[Tensor] | list[Tensor | None] | tuple[Tensor | None, ...]) -> Check:
    on_device = []
    with internals.undispatched():
        for tensor in tensors:
            if type(tensor) is not Tensor and (tensor := _plain(tensor)) is None:
                continue
            if tensor.layout is not torch.strided or tensor.is_nested or not tensor.is_floating_point():
                if (tensor := _plain(tensor)) is None:
                    continue
            if tensor.requires_grad:
                tensor = tensor.detach()
            if not tensor.is_cpu:
                on_device += [] if tensor.is_meta or not tensor.numel() else [tensor]
            elif not math.isfinite(tensor.sum().item()) and not tensor.isfinite().all():  # a sum alone may overflow
                return False
        if not on_device:
            return True
        largest = internals.norms_of(on_device, math.inf)
        return torch.stack([each.to(largest[0].device, torch.float32) for each in largest]).max()


def _is_plain(tensor: Tensor | None) -> TypeGuard[Tensor]:
    return (
        type(tensor) is Tensor
        and tensor.is_cpu
        and tensor.layout is torch.strided
        and not (tensor.requires_grad or tensor.is_nested)
    )


def _sum_is_finite(tensor: Tensor) -> bool:
    with internals.undispatched():
        return cmath.isfinite(tensor.sum().item())


def _plain(tensor: Tensor | None) -> Tensor | None:
    """The floating-point numbers inside an unusual tensor, where they are to be had."""
    if tensor is None or tensor.is_nested:
        return None
    if type(tensor) is torch.nn.Parameter:
        return tensor.detach()
    if (local := internals.local_shard(tensor)) is not None:
        return local
    if type(tensor) is not Tensor:
        return None
    if tensor.is_sparse:
        return internals.sparse_values(tensor)
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() and tensor.layout is torch.strided else None


def _read(check: Check) -> bool:
    return check if isinstance(check, bool) else math.isfinite(check.item())


def _has_nan(tensor: Tensor) -> bool:
    with internals.undispatched():
        return type(tensor) is Tensor and tensor.layout is torch.strided and bool(tensor.isnan().any())
