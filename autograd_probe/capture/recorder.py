"""The recorder: switches capture on and off, and hands events to the sinks. Nested probes share one."""

from __future__ import annotations

import contextlib
import os
import threading
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import TYPE_CHECKING, Any, Protocol

from torch import nn

from autograd_probe import events
from autograd_probe.capture import internals, sites, wrappers
from autograd_probe.capture.backward.measure import Measure
from autograd_probe.capture.backward.postmortem import Postmortem
from autograd_probe.capture.backward.retention import Retention
from autograd_probe.capture.backward.runs import Backward, Run
from autograd_probe.capture.distributed import Distributed
from autograd_probe.capture.forward.arithmetic import Arithmetic
from autograd_probe.capture.forward.attributes import Attributes
from autograd_probe.capture.forward.cuts import Cuts
from autograd_probe.capture.forward.layers import Layers
from autograd_probe.capture.forward.mode import Mode
from autograd_probe.capture.forward.modules import Modules
from autograd_probe.capture.forward.operations import Operations
from autograd_probe.capture.forward.saved import Saved
from autograd_probe.capture.forward.writes import Writes
from autograd_probe.capture.guard import Part
from autograd_probe.capture.naming.names import Names
from autograd_probe.capture.naming.parameters import Parameters
from autograd_probe.capture.nan.gradients import NonfiniteGradients
from autograd_probe.capture.nan.losses import NonfiniteLosses
from autograd_probe.capture.patches import Patches
from autograd_probe.capture.records import Kept, Region
from autograd_probe.capture.tensors import Tensors
from autograd_probe.capture.updates.clearing import Clearing
from autograd_probe.capture.updates.gradients import Gradients
from autograd_probe.capture.updates.optimizers import Optimizers
from autograd_probe.capture.updates.steps import Step, Steps
from autograd_probe.source.lines import Stack

if TYPE_CHECKING:
    from torch.amp import GradScaler

RAISE_FAULTS = "AUTOGRAD_PROBE_RAISE"  # set in the environment, this makes the probe's own faults raise


class Sink(Protocol):
    measures: bool
    is_deep: bool
    is_recording: bool

    @property
    def may_record(self) -> bool:
        """Now or later."""

    def receive(self, event: object) -> None: ...

    def note_step(self, optimizer: int | None, is_done: bool) -> None:
        """The optimizer with that id begins or ends a step, recorded or not. None ends a round of updates by hand."""

    def explain(self, failure: events.Failure) -> str: ...


class ThreadState(threading.local):
    base: Stack | None = None  # the call of the running module
    running: nn.Module | None = None
    module: events.Module | None = None
    grad_off: tuple[tuple[str, Stack | None], ...] = ()  # what switched grad mode off; the innermost last
    inference: Stack | None = None
    region: Region | None = None
    backward: Run | None = None
    steps: tuple[Step, ...] = ()
    scaler: GradScaler | None = None
    armed = False  # the mode has been put on this thread's stack
    paused = False

    def __init__(self) -> None:
        self.unclaimed: list[tuple[Kept, str]] = []  # saved under hooks by the operation in progress

    @property
    def path(self) -> str:
        """The running module's name."""
        return self.module.name if self.module else ""


class Recorder:
    tensors: Tensors
    thread: ThreadState

    def __init__(self, tensors: Tensors | None = None) -> None:
        self.tensors, self.thread, self.mode = tensors or Tensors(), ThreadState(), Mode(self)
        self.sinks: list[Sink] = []
        self.recording = self.counting = self.deep = self.measuring = False
        self.is_sound = True  # no fault or interrupt has left its records half written
        self.home = threading.get_ident()
        self.names, self.parameters, self.distributed = Names(self), Parameters(self), Distributed(self)
        # The forward
        self.operations, self.modules, self.layers = Operations(self), Modules(self), Layers(self)
        self.attributes, self.arithmetic = Attributes(self), Arithmetic(self)
        self.cuts, self.writes, self.saved = Cuts(self), Writes(self), Saved(self)
        # The backward
        self.backward, self.postmortem = Backward(self), Postmortem(self)
        self.measure, self.retention = Measure(self), Retention(self)
        self.nan_losses, self.nan_gradients = NonfiniteLosses(self), NonfiniteGradients(self)
        # The update
        self.optimizers, self.steps = Optimizers(self), Steps(self)
        self.gradients, self.clearing = Gradients(self), Clearing(self)
        self._patches = {install: Patches() for install in _INSTALLERS}
        self._lock = threading.RLock()
        self._stepped: set[int] = set()  # the optimizers that have stepped in this iteration
        for part in list(vars(self).values()):
            if isinstance(part, Part):
                part.setup()

    @staticmethod
    def for_block(frame: FrameType, sink: Sink) -> Recorder:
        """A `with probe():` inside a loop need not work out the same names again in each round."""
        stack = sites.stack_at(frame, None)
        try:
            heir = _latest[0][1].heir() if _latest and _latest[0][0] is stack else None
            recorder = heir or Recorder()
        except Exception as error:
            recorder = Recorder()
            recorder.fault(error, sink)
        _latest[:] = [(stack, recorder)]
        return recorder

    def heir(self) -> Recorder | None:
        """A recorder with this one's names and plans, though nothing of what happened."""
        if self.sinks or not self.is_sound or not self.names.are_all_alive():
            return None
        heir = Recorder(self.tensors)
        heir.names.inherit(self.names)
        heir.parameters.inherit(self.parameters)
        heir.optimizers.inherit(self.optimizers)
        heir.backward.inherit(self.backward)
        for record in self.distributed.models:
            heir.distributed.introduce(record)
        return heir

    def attach(self, sink: Sink) -> None:
        if not self.sinks:
            self.home = threading.get_ident()
        self.sinks = [*self.sinks, sink]
        wrappers.active[0] = self
        self.refresh()
        for text in internals.LOST:
            sink.receive(events.Limit(text))
        self.optimizers.introduced.clear()
        if self.sinks == [sink]:
            self.clearing.resume()

    def detach(self, sink: Sink, is_interrupted: bool = False) -> None:
        self.is_sound &= not is_interrupted
        try:
            if self.recording and self.sinks == [sink]:
                self.nan_losses.end_block()
                self.gradients.interrupt(in_the_middle=False)
        finally:
            self.sinks = [other for other in self.sinks if other is not sink]
            self.refresh()

    def refresh(self) -> None:
        """Install just what the sinks need now."""
        sinks = self.sinks
        recording = [sink for sink in sinks if sink.is_recording]
        self.recording = bool(recording)
        self.deep, self.measuring = any(s.is_deep for s in recording), any(s.measures for s in recording)
        if not sinks and wrappers.active[0] is self:
            wrappers.active[0] = None
        self.counting = any(sink.may_record for sink in sinks)
        needs = (bool(sinks), self.recording)
        for (install, installed), needed in zip(self._patches.items(), needs, strict=True):
            if not needed:
                installed.undo()
            elif not installed:
                install(installed)
        if not self.recording:
            while internals.remove_mode(self.mode) is not None:  # a backward that was cut short leaves a second
                pass
            self.thread.armed = False
        elif not self.thread.armed:
            self.thread.armed = True
            internals.insert_mode(self.mode)

    def arm_this_thread(self) -> None:
        if not self.thread.armed and not self.backward.active:
            self.thread.armed = True
            internals.insert_mode(self.mode, 0)

    def drop_inert_mode(self) -> None:
        if self.thread.backward is None and not self.backward.active:
            self.thread.armed = False
            self.mode.leave_this_thread()

    def is_watching(self) -> bool:
        """False inside a step, and inside a torch function that the mode has already seen."""
        return internals.mode_depth(self.mode) is not None

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        depth, self.thread.paused = internals.remove_mode(self.mode), True
        try:
            yield
        finally:
            self.thread.paused = False
            if depth is not None:
                internals.insert_mode(self.mode, depth)

    def emit(self, event: object) -> None:
        with self._lock:
            for sink in self.sinks:
                sink.receive(event)

    def after_step(self, optimizer: int) -> None:
        if self.recording:
            self.distributed.note_step()
            if optimizer in self._stepped or not self._stepped:
                self._stepped.clear()
                self._end_iteration()
            self._stepped.add(optimizer)
        self.tell_step(optimizer, True)

    def tell_step(self, optimizer: int | None, is_done: bool) -> None:
        for sink in self.sinks:
            sink.note_step(optimizer, is_done)
        self._follow_sinks()

    def end_round(self) -> None:
        """Updates by hand have no last one; the next backward shows that they are over."""
        if self.gradients.updated_by_hand and not self.backward.active:
            self.gradients.updated_by_hand = False
            if not self._stepped:
                self._end_iteration()
                self.tell_step(None, True)

    def _end_iteration(self) -> None:
        self.nan_gradients.end_iteration()
        self.retention.end_iteration()

    def _follow_sinks(self) -> None:
        """Not during a backward, whose engine has its own copy of the stack of modes."""
        if self.recording != any(sink.is_recording for sink in self.sinks) and not self.backward.active:
            if self.recording:
                self.gradients.interrupt(in_the_middle=True)
            self.refresh()

    def scaler_scale(self) -> float:
        return self.thread.scaler.get_scale() if self.thread.scaler else float("inf")

    def has_explained(self, error: BaseException) -> bool:
        return any(isinstance(note, Explanation) for note in getattr(error, "__notes__", ()))

    def explain(self, error: BaseException, failure: events.Failure) -> None:
        with self._lock:
            texts = [sink.explain(failure) for sink in self.sinks]
        if text := next((text for text in reversed(texts) if text), None):
            error.add_note(Explanation(text))

    def fault(self, error: Exception, sink: Sink | None = None) -> None:
        if os.environ.get(RAISE_FAULTS):
            raise error
        self.is_sound = self.measuring = False  # it would no longer know what to restore
        where = traceback.extract_tb(error.__traceback__)[-1]
        text = f"{type(error).__name__}: {error} ({os.path.basename(where.filename)}:{where.lineno})"
        with contextlib.suppress(Exception):
            (sink.receive if sink else self.emit)(events.Fault(text))


class Explanation(str):
    """A note of the probe's, told from others by its type. It is pickled as the plain string that it is."""

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


_latest: list[tuple[Stack, Recorder]] = []
_INSTALLERS = (wrappers.for_any_block, wrappers.for_recording)


def _leave_in_child() -> None:
    """A forked DataLoader worker is not part of the block."""
    if (recorder := wrappers.active[0]) is not None:
        recorder.sinks, recorder._lock = [], threading.RLock()
        recorder.refresh()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leave_in_child)
