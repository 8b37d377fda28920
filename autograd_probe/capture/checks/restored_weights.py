"""Looks at the parameters without an optimizer: how they began, and whether they end the block with the same bits.

A write to such a parameter may train it, or only put back a saved copy, as the swap of a moving average does.
"""

from __future__ import annotations

import functools
import weakref

from autograd_probe import events
from autograd_probe.capture.checks.check import Check
from autograd_probe.capture.internals.modules import is_constructor
from autograd_probe.capture.naming.names import Names
from autograd_probe.capture.state.fingerprints import Fingerprint, difference, fingerprint
from autograd_probe.capture.state.provenance import Leaf
from autograd_probe.capture.state.readout import Magnitude, Readout
from autograd_probe.capture.state.running import RunningBackward, Update
from autograd_probe.source.lines import Stack

_CHANGED_ASLEEP = 'it changed in iterations that steps="auto" did not record; leave that option out to see them'


class RestoredWeights(Check):
    readout: Readout
    names: Names

    def setup(self) -> None:
        self._known_flows: weakref.WeakSet[events.Flow] = weakref.WeakSet()
        self._waiting: set[Leaf] = set()  # for the next step, which may show that they have an owner
        self._first: dict[Leaf, tuple[Fingerprint | None, Stack]] = {}  # with the step at which it was taken

    def after_backward(self, backward: RunningBackward) -> None:
        flow = backward.event.flow
        if backward.event.accumulates and flow not in self._known_flows:
            self._known_flows.add(flow)
            self._waiting.update(leaf for leaf in backward.leaves if leaf.is_parameter and leaf not in self._first)

    def before_step(self, update: Update) -> None:
        if self._first and self.context.may_sleep and update.is_sampled:
            self._look_for_unseen_changes()
        unowned = []
        fingerprint_once = functools.cache(fingerprint)  # a whole model may lie in one flat storage
        while self._waiting:
            leaf = self._waiting.pop()
            if leaf.record and leaf.storage and not leaf.record.owners:
                self._first[leaf] = fingerprint_once(leaf.storage), update.event.stack
                unowned.append(leaf)
        if unowned:
            self._note_untrained(unowned)

    def _look_for_unseen_changes(self) -> None:
        fingerprint_once = functools.cache(fingerprint)
        for leaf, (first, _) in list(self._first.items()):
            if leaf.record and leaf.storage and not leaf.storage.writes and not leaf.record.owners:
                change = difference(first, fingerprint_once(leaf.storage), self.readout)
                self.readout.later(self._judge_unseen, leaf.record, change)

    def _judge_unseen(self, parameter: events.Parameter, change: Magnitude) -> None:
        if change.value > 0:
            self.context.emit(events.SteppedElsewhere([parameter], _CHANGED_ASLEEP))

    def _note_untrained(self, leaves: list[Leaf]) -> None:
        """A part that is loaded or in eval mode may well be meant to stay fixed. Tell the sinks of the others."""
        in_training = {record for module, record in self.names.live_modules() if vars(module).get("training")}
        untrained = {}
        for leaf in leaves:
            if leaf.record and leaf.record.module in in_training and not leaf.is_loaded:
                untrained[leaf.record] = leaf.attached is not None and is_constructor(leaf.attached.stack)
        self.context.emit(events.Untrained(untrained))

    def end_block(self) -> None:
        fingerprint_once = functools.cache(fingerprint)
        for leaf, (first, stack) in self._first.items():
            if leaf.record and leaf.storage and leaf.storage.writes and not leaf.record.owners:
                change = difference(first, fingerprint_once(leaf.storage), self.readout)
                self.readout.later(self._judge, leaf.record, stack, change)
        self.readout.fetch()  # a device has already been settled, and no later moment would ask it

    def _judge(self, parameter: events.Parameter, stack: Stack, change: Magnitude) -> None:
        if change.value == 0:
            self.context.emit(events.Observation("unowned-parameter", stack, [parameter]))
