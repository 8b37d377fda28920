"""Tells the sinks of each step, and acts on their answer: ends an iteration, and stops or resumes the recording.

Capture counts no iterations itself. Each probe's clock does, in `analysis/clock.py`.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch.optim import Optimizer

from autograd_probe import events
from autograd_probe.capture.checks.registry import Checks
from autograd_probe.capture.hooks.pauses import Pauses
from autograd_probe.capture.naming.optimizers import Optimizers
from autograd_probe.capture.state.part import Part, guarded
from autograd_probe.capture.state.running import Update
from autograd_probe.capture.tracking.ddp import DdpReducers


class IterationEnds(Part):
    optimizers: Optimizers
    ddp: DdpReducers
    checks: Checks
    pauses: Pauses

    def setup(self) -> None:
        self.reinstall: Callable[[], None] = lambda: None  # set from above: installs what the sinks now ask for
        self._latest: tuple[int, int] | None = None  # the id of a sink, and its count when an iteration last ended
        self.compiled_updates: list[Update] = []  # whose end no hook has shown

    def before_step(self, optimizer: Optimizer) -> None:
        self._tell_sinks(self.optimizers.record_of(optimizer), is_done=False)

    def after_step(self, optimizer: Optimizer) -> None:
        if self.context.is_recording:
            self.ddp.note_step()
            self._end_iteration_if_counted()
        self._tell_sinks(self.optimizers.record_of(optimizer), is_done=True)

    def end_hand_updates(self) -> None:
        """Updates by hand have no last one. The next backward shows that they are over."""
        if self.context.has_open_hand_updates and not self.context.backwards:
            self.context.has_open_hand_updates = False
            self.checks.end_hand_updates()
            self._end_iteration_if_counted()
            self._tell_sinks(None, is_done=True)

    @guarded
    def end_compiled_steps(self) -> None:
        """No hook runs after a compiled step. The checks look at its result before the next backward, or at the end."""
        updates, self.compiled_updates = self.compiled_updates, []
        for update in updates:
            # Inside autocast, the casts that were made since the step would seem to be older than it.
            if self.context.is_recording and not torch.is_autocast_enabled(update.tensors[0].device.type):
                self.checks.after_step(update)

    def _end_iteration_if_counted(self) -> None:
        """Of nested probes, the outermost that records sets the pace."""
        for sink in self.context.listeners():
            if sink.is_recording:
                counted = sink.iterations
                if (id(sink), counted) != self._latest:
                    self._latest = id(sink), counted
                    self.checks.end_iteration(counted)
                return

    def _tell_sinks(self, optimizer: events.Optimizer | None, is_done: bool) -> None:
        context = self.context
        for sink in context.listeners():
            sink.note_step(optimizer, is_done)
        if context.backwards:  # the engine has its own copy of the stack of modes, so any change has to wait
            return
        if context.is_recording != any(sink.is_recording for sink in context.sinks):
            if context.is_recording:
                self.pauses.pause_within_block()
            self.reinstall()
            if context.is_recording:  # the forward that comes next has to know whether it is sampled
                self.checks.sampling.follow_clock()
