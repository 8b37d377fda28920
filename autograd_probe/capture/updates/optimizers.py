"""Optimizers: their names, and what they own."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from types import FrameType

from torch import Tensor
from torch.optim import Optimizer

from autograd_probe import events
from autograd_probe.capture import sites
from autograd_probe.capture.guard import Part, guarded, in_bulk
from autograd_probe.capture.naming.trees import tensors_of
from autograd_probe.capture.records import Leaf, next_serial


@dataclass(eq=False)
class KnownOptimizer:
    optimizer: weakref.ref[Optimizer]
    built: events.Change | None = None
    record: events.Optimizer | None = None
    steps: int = 0  # begun, whether recorded or not
    keys: list[int] = field(default_factory=list)  # at the latest look: `Tensors.made`, and its tensors' ids
    leaves: list[Leaf] = field(default_factory=list)
    version: int | None = None  # of one of its parameters, when they were last cleared


class Optimizers(Part):
    def setup(self) -> None:
        self._known: dict[int, KnownOptimizer] = {}
        self._by_name: dict[str, KnownOptimizer] = {}
        self._unnamed: list[KnownOptimizer] = []
        self.introduced: set[events.Optimizer] = set()  # to the present sinks

    def known(self, optimizer: Optimizer) -> KnownOptimizer:
        known = self._known.get(id(optimizer))
        if known is None or known.optimizer() is not optimizer:
            known = self._known[id(optimizer)] = KnownOptimizer(weakref.ref(optimizer))
        return known

    @guarded
    def note_built(self, optimizer: Optimizer, frame: FrameType) -> None:
        known = self.known(optimizer)
        if known.built is None and known.record is None:
            self._unnamed = [*self._unnamed[-1023:], known]
        known.built = events.Change(sites.stack_at(frame, self.thread.base), next_serial())

    def inherit(self, earlier: Optimizers) -> None:
        self._known = {
            key: KnownOptimizer(old.optimizer, old.built, old.record, keys=old.keys, leaves=old.leaves)
            for key, old in earlier._known.items()
            if old.optimizer() is not None
        }
        self._by_name = {known.record.name: known for known in self._known.values() if known.record}
        for old in earlier._known.values():
            for parameter in old.record.parameters if old.record and old.optimizer() is None else ():
                parameter.owners = [owner for owner in parameter.owners if owner is not old.record]

    def all_known(self) -> list[KnownOptimizer]:
        return list(self._known.values())

    def introduce_new(self) -> None:
        """Before the first backward after they were built: by then variables hold them."""
        unnamed, self._unnamed = self._unnamed, []
        for known in unnamed:
            if known.record is None and (optimizer := known.optimizer()) is not None:
                self.describe(optimizer)

    def describe(self, optimizer: Optimizer) -> tuple[events.Optimizer, list[Tensor], list[Leaf]]:
        known = self.known(optimizer)
        tensors = tensors_of(optimizer)
        keys = [self.tensors.made, *map(id, tensors)]
        record = known.record or self._introduce(known, optimizer)
        if keys != known.keys:
            self._look_again(known, record, optimizer, tensors)
            known.keys = [self.tensors.made, *keys[1:]]
        if record not in self.introduced:
            self.introduced.add(record)
            self.recorder.emit(events.Introduced(record))
        return record, tensors, known.leaves

    def _introduce(self, known: KnownOptimizer, optimizer: Optimizer) -> events.Optimizer:
        new = known.record = self.recorder.names.of_optimizer(optimizer)
        old = self._by_name.get(new.name)
        if old is not None and old.record is not None and old.optimizer() is None:
            known.record = old.record
            known.record.type, known.record.spelled = new.type, new.spelled
        self._by_name[new.name] = known
        return known.record

    @in_bulk
    def _look_again(
        self, known: KnownOptimizer, record: events.Optimizer, optimizer: Optimizer, tensors: list[Tensor]
    ) -> None:
        known.leaves = self.tensors.leaves_of(tensors)
        if [leaf.record for leaf in known.leaves] == record.parameters:
            return
        record.built = known.built
        self.introduced.discard(record)
        places = [
            f"{record.name}.param_groups[{number}]['params'][{index}]"
            for number, group in enumerate(optimizer.param_groups)
            for index in range(len(group["params"]))
        ]
        for parameter in record.parameters:
            parameter.owners = [owner for owner in parameter.owners if owner is not record]
        record.parameters = self.recorder.parameters.of(tensors, places, are_trained=True)
        for parameter, leaf in zip(record.parameters, known.leaves, strict=True):
            parameter.is_input, parameter.successor = False, leaf.successor.record if leaf.successor else None
            if record not in parameter.owners:
                parameter.owners.append(record)
