"""Spares a line that runs over and over under `no_grad` the work of finding its result's provenance each time.

If a function of torch's gets arguments of the same provenance as last time, so does its result. Equal provenances from
one line are one object, so that the next line finds its arguments unchanged too.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from autograd_probe.capture.internals.functions import Kind
from autograd_probe.capture.internals.tensors import versions_of
from autograd_probe.capture.state.op import Op
from autograd_probe.capture.state.part import Part
from autograd_probe.capture.state.provenance import Detached
from autograd_probe.capture.state.running import RunningOp
from autograd_probe.capture.tracking.cuts import Cuts
from autograd_probe.source.lines import Stack

MOST_LINES = 20_000
MOST_ARGUMENTS = 32
_FLAGS = frozenset({bool, int, float, type(None)})  # whether it is zero or false may decide what the function does
_IRRELEVANT = frozenset({str, slice, type(...), torch.Size, torch.device})

Signature = list[object]  # all that the provenance of a call's result depends on


@dataclass(eq=False)
class Repeat:
    """What the latest call on a line was given, and made."""

    signature: Signature
    made: Detached | None


class LessonOp(RunningOp):
    """A call that is recorded as any other, and from which later ones may be repeated."""

    __slots__ = ("signature",)
    signature: Signature


class Repeats(Part):
    cuts: Cuts

    def setup(self) -> None:
        self.latest: dict[Stack, Repeat] = {}

    def signature_of(self, kind: Kind, stack: Stack, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Signature | None:
        """Return None for a call that can't be repeated."""
        context = self.context
        if context.is_deep or torch.is_inference_mode_enabled() or self.cuts.through_python(stack) is not None:
            return None
        signature: Signature = [kind, self.thread.grad_off, *kwargs]
        values = [*args, *kwargs.values()]
        for value in values:
            its_type = type(value)
            if its_type is Tensor or its_type is Parameter:
                source = self.tensors.provenance(value)
                # The record of an operation has to die with its graph.
                if type(source) is Op or (context.was_any_grad_fetched and self._is_from_gradient(value)):
                    return None
                signature += source, value.dtype, not value.dim()
            elif its_type in _FLAGS:
                signature += its_type, not value
            elif its_type is torch.dtype:
                signature.append(value)
            elif its_type in (list, tuple) and len(values) + len(value) <= MOST_ARGUMENTS:
                values += value
            elif its_type not in _IRRELEVANT:
                return None
        return signature

    def _is_from_gradient(self, tensor: Tensor) -> bool:
        """Each use of a gradient is an event."""
        storage = self.tensors.known_storage(tensor)
        return storage is not None and bool(storage.gradients)

    def repeat(self, latest: Repeat, result: object) -> None:
        if latest.made is not None and type(result) is Tensor and not result.requires_grad:
            self.tensors.remember(result, latest.made)

    def learn(self, call: LessonOp, result: object) -> None:
        """The call has been recorded."""
        has_written = call.versions is not None and call.versions != versions_of(call.inputs)
        if has_written or any(source.gradients for source in call.sources):
            return
        if type(result) is Tensor and not result.requires_grad and call.sources:
            made = self.tensors.detached(result)
            if made is not None and made.stack is call.stack and not made.has_own_version:
                self._keep(call, self._as_last_time(call.stack, result, made))
        elif type(result) is bool or (type(result) is Tensor and not result.requires_grad):
            self._keep(call, None)

    def _as_last_time(self, stack: Stack, result: Tensor, made: Detached) -> Detached:
        latest = self.latest.get(stack)
        if latest is None or latest.made is None or vars(latest.made) != vars(made):
            return made
        self.tensors.replace(result, made, latest.made)
        return latest.made

    def _keep(self, call: LessonOp, made: Detached | None) -> None:
        if len(self.latest) >= MOST_LINES:
            self.latest.clear()
        self.latest[call.stack] = Repeat(call.signature, made)
