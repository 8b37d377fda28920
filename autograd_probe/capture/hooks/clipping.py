"""Follows calls of `clip_grad_norm_` and its kin. The mode is off inside them, and one event stands for all."""

from __future__ import annotations

import math
from collections.abc import Iterator
from types import FrameType, GeneratorType
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from autograd_probe import events
from autograd_probe.capture.internals.clipping import is_spent
from autograd_probe.capture.internals.modes import insert_mode, remove_mode
from autograd_probe.capture.internals.scalers import scale_of, unscales_in_step
from autograd_probe.capture.naming.optimizers import Optimizers, unwrapped
from autograd_probe.capture.state.part import Part, guarded
from autograd_probe.capture.state.running import Versions
from autograd_probe.capture.state.sites import stack_at
from autograd_probe.capture.tracking.arrivals import GradientArrivals
from autograd_probe.capture.tracking.gradients import Gradients
from autograd_probe.capture.tracking.writes import Writes
from autograd_probe.source.lines import Stack

NO_BOUND = 1e6  # a clip with such a bound is only there to return the norm


class ClipCall(NamedTuple):
    """The arguments of a clip. Torch gets `args` and `kwargs`, in which a new iterator stands for one that was read."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    tensors: object
    bound: object
    is_spent: bool


class BeforeClip(NamedTuple):
    mode_depth: int | None
    stack: Stack
    saved_gradients: Versions


def read_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> ClipCall:
    """This runs the program's own iterator, so what it raises is no fault of the probe's."""
    named = {**kwargs, **dict(zip(("parameters", "max_norm"), args, strict=False))}
    given = named.get("parameters")
    bound = named.get("max_norm", named.get("clip_value"))
    if isinstance(given, Tensor):
        return ClipCall(args, kwargs, [given], bound, False)
    if not hasattr(type(given), "__iter__"):
        return ClipCall(args, kwargs, given, bound, False)
    was_spent = is_spent(given)
    tensors = list(given)  # type: ignore[arg-type]
    again: list[Any] | Iterator[Any] = tensors
    if isinstance(given, GeneratorType):  # torch warns of an empty generator, and of nothing else that is empty
        again = (tensor for tensor in tensors)
    if args:
        return ClipCall((again, *args[1:]), kwargs, tensors, bound, was_spent)
    return ClipCall(args, {**kwargs, "parameters": again}, tensors, bound, was_spent)


class Clipping(Part):
    optimizers: Optimizers
    gradients: Gradients
    arrivals: GradientArrivals
    writes: Writes

    def setup(self) -> None:
        self.was_scale_asked = False  # the program has called a scaler's `get_scale()`
        self._clipped: events.Reading | None = None  # the gradients at the latest clip

    @guarded
    def before_clip(self, call: ClipCall, function: str, frame: FrameType) -> BeforeClip | None:
        tensors = call.tensors
        if not isinstance(tensors, list) or not all(isinstance(tensor, Tensor) for tensor in tensors):
            return None
        stack = stack_at(frame, self.thread.module_call)
        leaves = [tensor for tensor in tensors if tensor.is_leaf]
        self.arrivals.collect(leaves)
        is_part_of_step = bool(self.thread.steps) and not self.thread.steps[-1].is_in_closure
        if not is_part_of_step and not any(tensor.retains_grad for tensor in tensors):
            self._announce(call, function, stack, leaves, len(tensors))
        saved = self.writes.saved_gradients(tensor.grad for tensor in leaves)
        self.thread.is_clipping = True
        return BeforeClip(remove_mode(self.context.mode), stack, saved)

    @guarded
    def after_clip(self, before: BeforeClip, function: str) -> None:
        self.thread.is_clipping = False
        if before.mode_depth is not None and self.context.is_recording:
            insert_mode(self.context.mode, before.mode_depth)
        if before.saved_gradients:
            self.writes.log_changed(before.saved_gradients, before.stack, function)
            before.saved_gradients.clear()

    def _announce(self, call: ClipCall, function: str, stack: Stack, tensors: list[Tensor], count: int) -> None:
        bound = float(call.bound) if isinstance(call.bound, (int, float)) else math.nan
        if bound >= NO_BOUND:
            return
        usable = [tensor for tensor in tensors if tensor.requires_grad or tensor.grad is not None]
        event = events.Clipped(stack, function, bound)
        for tensor, leaf in zip(usable, self.tensors.leaves_of(usable), strict=True):
            if leaf.record:
                event.parameters.append(leaf.record)
                if tensor.grad is not None:
                    event.found.append(leaf.record)
        held = self.gradients.holding.intersection(event.found)
        # Of a step during the sleep of steps="auto", only `used_up` knows.
        event.were_applied = bool(held) and (held <= self.gradients.stepped or held <= self.gradients.used_up)
        event.follows_gap = self.gradients.reading is self.gradients.reading_before_gap
        if call.is_spent:
            event.lack = "spent"
        elif not count:
            event.lack = "empty"
        elif not usable and not any(isinstance(tensor, nn.Parameter) for tensor in tensors):
            event.lack = "values"
        self._clipped = self.gradients.reading
        self.context.emit(event)

    @guarded
    def before_unscaling(self, scaler: GradScaler, optimizer: Optimizer, frame: FrameType) -> None:
        """The optimizer's gradients are about to be divided by the scale, which matters only after a clip."""
        if not self.context.is_recording or self._clipped is not self.gradients.reading:
            return
        (scale,) = self.gradients.readout.magnitudes_now([scale_of(scaler)])
        parameters = self.optimizers.describe(unwrapped(optimizer)).record.parameters
        stack = stack_at(frame, self.thread.module_call)
        is_in_step = self.thread.scaler is not None
        self.context.emit(events.Unscaled(stack, parameters, scale, self.was_scale_asked, is_in_step))

    @guarded
    def before_scaler_step(self, scaler: GradScaler, optimizer: Optimizer, frame: FrameType) -> None:
        """A fused optimizer divides by the scale itself, so no `unscale_` would tell of it."""
        if unscales_in_step(scaler, optimizer):
            self.before_unscaling(scaler, optimizer, frame)
