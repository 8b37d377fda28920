"""Keeps one `events.Parameter` for each name, and binds leaves to them."""

from __future__ import annotations

from typing import TypeVar

from torch import Tensor

from autograd_probe import events
from autograd_probe.capture.state.arguments import shape_of
from autograd_probe.capture.state.part import Part
from autograd_probe.capture.state.provenance import Leaf

T = TypeVar("T")


class ParameterRecords(Part):
    """A new tensor under an old name takes over its record, so a model that is rebuilt stays one row of the table."""

    def setup(self) -> None:
        self._by_name: dict[str, events.Parameter] = {}
        self._leaves: dict[events.Parameter, Leaf] = {}

    def inherit(self, earlier: ParameterRecords) -> None:
        self._by_name = earlier._by_name
        self._leaves = earlier._leaves

    def bind(self, leaf: Leaf, tensor: Tensor, name: str, module: events.Module | None) -> events.Parameter:
        """Name a leaf. It keeps a name that it has, unless that is a stand-in, or this one is the first by a module."""
        if leaf.record is not None and not leaf.record.anonymous and (leaf.record.module or module is None):
            return leaf.record
        record = self._by_name.get(name)
        if record is None:
            record = self._new_record(leaf, name, module)
        elif leaf.is_parameter and not leaf.is_unsharded:
            self._displace(self._leaves.get(record), leaf)
        if not leaf.is_unsharded:
            self._leaves[record] = leaf
            record.attached = leaf.attached
            record.frozen = leaf.first_frozen
            record.unfrozen = leaf.unfrozen
            record.required_grad = tensor.requires_grad
        record.shape = shape_of(tensor)
        leaf.record = record
        self.tensors.generation += 1
        return record

    def _new_record(self, leaf: Leaf, name: str, module: events.Module | None) -> events.Parameter:
        record = self._by_name[name] = leaf.record or events.Parameter(name)
        record.name = name
        record.module = module
        record.anonymous = record.is_beyond_search = False
        record.is_input = not leaf.is_parameter and module is None and not record.owners
        if module is not None:
            module.parameters.append(record)
        return record

    def _displace(self, old: Leaf | None, new: Leaf) -> None:
        if old is None or old is new or old.storage is None:
            return
        if old.storage() is not None:
            old.record = None  # it is still alive, so it needs a name of its own

    def drop(self, root: events.Module) -> None:
        """Take the names from all parameters of an outermost module."""
        self.tensors.generation += 1
        for parameter in root.all_parameters():
            self._by_name.pop(parameter.name, None)
            leaf = self._leaves.pop(parameter, None)
            if leaf is not None:
                leaf.record = None

    def rename_module(self, old: str, new: str) -> None:
        for name, parameter in rename_below(self._by_name, old, new):
            parameter.name = name


def rename_below(table: dict[str, T], old: str, new: str) -> list[tuple[str, T]]:
    """Move the entries at and below the name `old`, and return them under their new keys."""
    keys = [key for key in table if key == old or key.startswith((f"{old}.", f"{old}["))]
    moved = [(new + key[len(old) :], table.pop(key)) for key in keys]
    table.update(moved)
    return moved
