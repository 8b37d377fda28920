"""Finds parameters that get gradient and have no optimizer, and that someone trains all the same.

Torch's own code may do that out of the mode's sight, or an optimizer on a flat tensor whose memory they share, or the
rank that has their shard. Their values tell, so this needs no knowledge of the framework.
"""

from __future__ import annotations

from torch import Tensor

from autograd_probe import events
from autograd_probe.capture.checks.check import Check
from autograd_probe.capture.state.fingerprints import Fingerprint, difference, fingerprint
from autograd_probe.capture.state.provenance import Leaf, StorageRecord, next_serial
from autograd_probe.capture.state.readout import Magnitude, Readout
from autograd_probe.capture.state.running import RunningBackward
from autograd_probe.capture.tracking.gradients import Gradients

# Counted in backwards. By the first, most optimizers are known; the last leaves room for gradient accumulation.
FIRST_LOOK = 2
LATER_LOOKS = (3, 10, 130)

_SENT = "the gradient went to other ranks, and new weights came back; see the reports of those ranks"
UNSEEN_UPDATE = "the weights change, but the probe did not see which gradient went into the update"


class ForeignUpdates(Check):
    gradients: Gradients
    readout: Readout

    def setup(self) -> None:
        self._backwards = 0
        self._known: set[events.Parameter] = set()  # looked at, or updated by hand
        self._by_hand: set[events.Parameter] = set()
        self._watched: dict[Leaf, int] = {}  # each with the serial of its first look
        self._fingerprints: dict[StorageRecord, Fingerprint | None] = {}
        self._flow: events.Flow | None = None  # of the latest backward that was looked at

    def before_backward(self, backward: RunningBackward) -> None:
        if self._backwards >= LATER_LOOKS[-1] or not backward.arguments.accumulate_grad:
            return
        if backward.outer is None:
            self._backwards += 1
            if self._backwards in LATER_LOOKS:
                self._compare()
        if FIRST_LOOK <= self._backwards < LATER_LOOKS[-1] and backward.plan.flow is not self._flow:
            self._flow = backward.plan.flow
            self._watch(backward.leaves)

    def after_hand_update(self, update: events.HandUpdate, value: Tensor) -> None:
        self._known.add(update.parameter)
        self._by_hand.add(update.parameter)

    def end_block(self) -> None:
        if self._watched and self._backwards < LATER_LOOKS[-1]:
            self._compare()
            self.readout.fetch()

    def _watch(self, leaves: list[Leaf]) -> None:
        for leaf in leaves:
            parameter, storage = leaf.record, leaf.storage
            if parameter is None or parameter.owners or parameter.is_input or parameter in self._known:
                continue
            self._known.add(parameter)
            if storage is None or leaf.is_unsharded:  # FSDP fills that memory anew for each use
                continue
            self._watched[leaf] = next_serial()
            if storage not in self._fingerprints:
                self._fingerprints[storage] = fingerprint(storage)

    def _compare(self) -> None:
        sent: list[events.Parameter] = []
        in_doubt: dict[StorageRecord, list[Leaf]] = {}
        for leaf, since in list(self._watched.items()):
            parameter, storage = leaf.record, leaf.storage
            if parameter is None or storage is None or parameter.owners:
                del self._watched[leaf]
            elif leaf.leaf_mask & self.gradients.sent_mask and _was_written(storage, since):
                del self._watched[leaf]
                sent.append(parameter)
            elif not _was_written(storage, since) or self._may_follow_gradient(leaf):
                in_doubt.setdefault(storage, []).append(leaf)
        if sent:
            self.context.emit(events.SteppedElsewhere(sent, _SENT))
        for storage, leaves in in_doubt.items():
            change = difference(self._fingerprints.get(storage), fingerprint(storage), self.readout)
            self.readout.later(self._judge, leaves, change)

    def _may_follow_gradient(self, leaf: Leaf) -> bool:
        """The sinks have heard of a write, but its value may have come from the gradient unseen, as through NumPy."""
        was_read = bool(leaf.leaf_mask & self.gradients.read_mask)
        return was_read and leaf.record not in self._by_hand and leaf.record not in self.gradients.ever_copied

    def _judge(self, leaves: list[Leaf], change: Magnitude) -> None:
        if change.value == 1:
            for leaf in leaves:
                self._watched.pop(leaf, None)
            were_sent = all(leaf.leaf_mask & self.gradients.sent_mask for leaf in leaves)
            parameters = [leaf.record for leaf in leaves if leaf.record]
            self.context.emit(events.SteppedElsewhere(parameters, _SENT if were_sent else UNSEEN_UPDATE))


def _was_written(storage: StorageRecord, since: int) -> bool:
    """Whether a line of the program wrote to it. A step that did was one on another tensor in the same memory."""
    return any(write.serial > since and write.optimizer is None for write in storage.writes or ())
