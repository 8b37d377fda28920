"""The moments at which a check is called."""

from __future__ import annotations

from torch import Tensor

from autograd_probe import events
from autograd_probe.capture.state.part import Part
from autograd_probe.capture.state.running import RunningBackward, RunningOp, Update


class Check(Part):
    """A check overrides the moments that it needs, and is listed in `registry.py`.

    It is called only in recorded iterations, but for `after_error`. Nothing that it does with tensors is recorded, and
    if it raises, the report gets a `probe-fault` note. It must change no tensor, and keep none. It reads values
    through `Readout`, which knows the tensors that can't be read, and spares a device from being waited for.
    """

    def before_backward(self, backward: RunningBackward) -> None:
        """The graph has been read, and the engine is about to run it."""

    def before_unrecorded_backward(self, backward: RunningBackward) -> None:
        """`steps="auto"` is asleep, and has not read the graph. Only the backward's arguments and line are known."""

    def after_backward(self, backward: RunningBackward) -> None:
        """The engine has returned or raised."""

    def before_step(self, update: Update) -> None:
        """An optimizer is about to apply these gradients, unless `update.event.skipped` says that a scaler skips it."""

    def after_step(self, update: Update) -> None:
        """The optimizer has applied them. `update.grads` is empty now."""

    def after_hand_update(self, update: events.HandUpdate, value: Tensor) -> None:
        """The program's own code has given a parameter this value, computed from gradients."""

    def end_iteration(self) -> None:
        """An iteration has been counted."""

    def end_block(self) -> None:
        """The outermost `with probe():` is being left."""

    def after_error(self, error: Exception, failed: RunningBackward | RunningOp | None) -> None:
        """A backward or an operation has raised, or with None, the running DistributedDataParallel model itself."""


class SampledCheck(Check):
    """It rests between samples: no backward, step or end of an iteration calls it, unless one such check is busy.

    The rest ends with a sampled iteration, a sampled step, or a step that finds a gradient on a frozen parameter.
    """

    def is_busy(self) -> bool:
        """Whether it follows a suspect, or awaits the end of a step. This is asked at the end of an iteration."""
        return False
