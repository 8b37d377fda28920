"""The recorder builds capture's parts, and switches them on and off as probes come and go. Nested probes share one."""

from __future__ import annotations

import os
import threading
from types import FrameType
from typing import Any

from autograd_probe import events
from autograd_probe.capture.assembly import Assembly
from autograd_probe.capture.checks.registry import Checks
from autograd_probe.capture.hooks.iterations import IterationEnds
from autograd_probe.capture.hooks.pauses import Pauses
from autograd_probe.capture.hooks.refusals import Refusals
from autograd_probe.capture.installation import Installation
from autograd_probe.capture.internals.features import LOST
from autograd_probe.capture.naming.names import Names
from autograd_probe.capture.naming.optimizers import Optimizers
from autograd_probe.capture.state.context import Context, Sink
from autograd_probe.capture.state.sampling import Sampling
from autograd_probe.capture.state.sites import make_room, stack_at
from autograd_probe.capture.state.tensors import Tensors
from autograd_probe.capture.subjects import Subjects
from autograd_probe.capture.tracking.op_records import OpRecords
from autograd_probe.capture.wrappers.active import Hooks
from autograd_probe.source.lines import Stack


class Recorder:
    _current: Recorder | None = None  # the one that has sinks
    _latest: tuple[Stack, Recorder] | None = None  # the latest to be built, with the line of its block

    def __init__(self, tensors: Tensors | None = None) -> None:
        self.context = Context(tensors or Tensors())
        self._entered_by: dict[Sink, dict[str, Any]] = {}  # the state of the thread that entered each
        self._parts = Assembly(self.context)
        hooks = Hooks(*self._parts.fields_of(Hooks))
        self._installation = Installation(hooks)
        self._parts[IterationEnds].reinstall = self._installation.refresh

    @property
    def subjects(self) -> Subjects:
        return self._parts[Subjects]

    @classmethod
    def current(cls) -> Recorder | None:
        return cls._current

    @classmethod
    def for_block(cls, frame: FrameType, sink: Sink) -> Recorder:
        """Return a new recorder. A `with probe():` in a loop need not work out the same names and plans each time."""
        make_room()
        stack = stack_at(frame, None)
        heir = fault = None
        try:
            if cls._latest is not None and cls._latest[0] is stack:
                heir = cls._latest[1]._heir()
        except Exception as error:
            fault = error
        recorder = heir or Recorder()
        if fault is not None:
            recorder.context.fault(fault, sink)
        cls._latest = stack, recorder
        return recorder

    def _heir(self) -> Recorder | None:
        """Return a recorder with this one's names and plans, though nothing of what happened."""
        if self.context.sinks or not self.context.is_sound or not self._parts[Names].are_all_alive():
            return None
        heir = Recorder(self.context.tensors)
        heir.context.has_gradient_observers = self.context.has_gradient_observers
        heir._parts.inherit(self._parts)
        return heir

    def attach(self, sink: Sink) -> None:
        context = self.context
        is_outermost = not context.sinks
        if is_outermost:
            context.home_thread = threading.get_ident()
        context.sinks = [*context.sinks, sink]
        context.thread.own_sinks += (sink,)
        self._entered_by[sink] = vars(context.thread)
        Recorder._current = self
        self._installation.refresh()
        for text in LOST:
            sink.receive(events.Limit(text))
        self._parts[Optimizers].introduced.clear()
        self._parts[OpRecords].forget_criteria()
        if not sink.iterations:
            self._parts[Sampling].start_over()
        if is_outermost:
            self._parts[Pauses].resume()

    def detach(self, sink: Sink, is_interrupted: bool = False) -> None:
        context = self.context
        if is_interrupted:
            context.is_sound = False
        try:
            self._parts[IterationEnds].end_compiled_steps()
            self.settle()
            if context.is_recording and context.sinks == [sink]:
                self._parts[Checks].end_block()
                self._parts[Pauses].pause_between_blocks()
        finally:
            self._keep_only([other for other in context.sinks if other is not sink])
            self._leave_thread(sink)

    def _leave_thread(self, sink: Sink) -> None:
        """A thread that has left its own probes is left alone, though those of other threads are still open."""
        entered_by = self._entered_by.pop(sink, None)
        if entered_by is None:
            return
        entered_by["own_sinks"] = tuple(other for other in entered_by["own_sinks"] if other is not sink)
        thread = self.context.thread
        is_inside_another = any(other in self.context.sinks for other in (*thread.own_sinks, *thread.inherited_sinks))
        if not is_inside_another:
            self._installation.take_mode_from_thread()

    def explain_at_exit(self, error: BaseException) -> None:
        """An exception is leaving the block. It may have been raised where no hook of the probe's saw that."""
        self._parts[Refusals].after_unseen(error)

    def settle(self) -> None:
        """Get the answers that a device still owes, so that a report is complete."""
        if self.context.is_recording or self.context.may_sleep:
            self._parts[Checks].settle()

    def _keep_only(self, sinks: list[Sink]) -> None:
        self.context.sinks = sinks
        if not sinks and Recorder._current is self:
            Recorder._current = None
        self._installation.refresh()

    @classmethod
    def leave_in_child(cls) -> None:
        """A forked DataLoader worker is not part of the block."""
        if cls._current is not None:
            cls._current.context.lock = threading.RLock()  # another thread may have held these at the fork
            cls._current._installation.lock = threading.RLock()
            cls._current._keep_only([])


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=Recorder.leave_in_child)
