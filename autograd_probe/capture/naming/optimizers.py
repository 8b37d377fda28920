"""Keeps a record for each optimizer, with its name and the parameters that it owns."""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from types import FrameType
from typing import NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from autograd_probe import events
from autograd_probe.capture.naming.names import Names
from autograd_probe.capture.naming.parameters import Parameters
from autograd_probe.capture.naming.trees import tensors_of
from autograd_probe.capture.state import sites
from autograd_probe.capture.state.part import Part, guarded, locked, without_gc
from autograd_probe.capture.state.provenance import Leaf, next_serial

MOST_UNNAMED = 1024


@dataclass(eq=False)
class KnownOptimizer:
    optimizer: weakref.ref[Optimizer]
    built: events.Change | None = None  # when it last got a group of parameters
    record: events.Optimizer | None = None
    leaves: list[Leaf] = field(default_factory=list)
    leaves_key: list[int] = field(default_factory=list)  # when `leaves` was made: `Tensors.generation`, and their ids
    steps: int = 0  # begun, whether recorded or not
    version: int | None = None  # of one of its parameters, at the latest look for a step that ran unseen


class Owned(NamedTuple):
    """An optimizer's record, and its parameters in the order of `record.parameters`."""

    record: events.Optimizer
    tensors: list[Tensor]
    leaves: list[Leaf]


class Optimizers(Part):
    names: Names
    parameters: Parameters

    def setup(self) -> None:
        self.introduced: set[events.Optimizer] = set()  # to the present sinks
        self._known: dict[int, KnownOptimizer] = {}  # by the optimizer's id
        self._by_name: dict[str, KnownOptimizer] = {}
        self._unnamed: list[KnownOptimizer] = []

    def inherit(self, earlier: Optimizers) -> None:
        for key, old in earlier._known.items():
            if old.optimizer() is not None:
                self._known[key] = KnownOptimizer(old.optimizer, old.built, old.record, old.leaves, old.leaves_key)
            elif old.record is not None:
                _disown(old.record)
        self._by_name = {known.record.name: known for known in self._known.values() if known.record}

    def known(self, optimizer: Optimizer) -> KnownOptimizer:
        known = self._known.get(id(optimizer))
        if known is None or known.optimizer() is not optimizer:
            known = self._known[id(optimizer)] = KnownOptimizer(weakref.ref(optimizer))
        return known

    def all_known(self) -> list[KnownOptimizer]:
        return list(self._known.values())

    @guarded
    def note_built(self, optimizer: Optimizer, frame: FrameType) -> None:
        """It is being given a group of parameters. No variable need hold it yet, so its name has to wait."""
        known = self.known(optimizer)
        if known.built is None and known.record is None:
            self._unnamed = [*self._unnamed, known][-MOST_UNNAMED:]
        known.built = events.Change(sites.stack_at(frame, self.thread.module_call), next_serial())

    def introduce_new(self) -> None:
        """Name those that have been built since the latest backward."""
        unnamed = self._unnamed
        self._unnamed = []
        for known in unnamed:
            optimizer = known.optimizer()
            if known.record is None and optimizer is not None:
                self.describe(optimizer)

    @locked
    def record_of(self, optimizer: Optimizer) -> events.Optimizer:
        """Name the optimizer if need be. One that is built anew under an old name takes over the old record."""
        known = self.known(optimizer)
        if known.record is not None:
            return known.record
        new = known.record = self.names.of_optimizer(optimizer, known.built)
        old = self._by_name.get(new.name)
        if old is not None and old.record is not None and old.optimizer() is None:
            known.record = old.record
            known.record.type = new.type
            known.record.spelled = new.spelled
        self._by_name[new.name] = known
        return known.record

    @locked
    def describe(self, optimizer: Optimizer) -> Owned:
        """Bring its record up to date with what it owns now, and make sure that the sinks know of it."""
        known = self.known(optimizer)
        record = known.record or self.record_of(optimizer)
        tensors = tensors_of(optimizer)
        key = [self.tensors.generation, *map(id, tensors)]
        if key != known.leaves_key:
            self._list_parameters(known, record, optimizer, tensors)
            known.leaves_key = [self.tensors.generation, *key[1:]]
        if record not in self.introduced:
            self.introduced.add(record)
            self.context.emit(events.Introduced(record))
        return Owned(record, tensors, known.leaves)

    @without_gc
    def _list_parameters(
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
        _disown(record)
        record.parameters = self.parameters.of(tensors, places, are_trained=True)
        for parameter, leaf in zip(record.parameters, known.leaves, strict=True):
            parameter.is_input = False
            _stand_for_itself(leaf)
            parameter.successor = leaf.successor.record if leaf.successor else None
            if record not in parameter.owners:
                parameter.owners.append(record)


def _stand_for_itself(leaf: Leaf) -> None:
    """A master copy may be a plain tensor. What is computed from it comes from it, and no longer from its original."""
    storage = leaf.storage
    if not leaf.is_parameter and storage is not None and len(storage.leaves) == 1:
        storage.provenance = leaf.while_frozen
        storage.aliases = None


def _disown(optimizer: events.Optimizer) -> None:
    for parameter in optimizer.parameters:
        parameter.owners = [owner for owner in parameter.owners if owner is not optimizer]


def unwrapped(optimizer: Optimizer) -> Optimizer:
    """Frameworks hand a scaler a wrapper of theirs."""
    while True:
        attributes = vars(optimizer)
        inner = attributes.get("optimizer") or attributes.get("_optimizer")
        if not isinstance(inner, Optimizer):
            return optimizer
        optimizer = inner
