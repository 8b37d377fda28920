"""Gives modules and optimizers the names that they have in the user's code."""

from __future__ import annotations

import weakref
from typing import Any, TypeVar

from torch import nn
from torch.optim import Optimizer

from autograd_probe import events
from autograd_probe.capture import internals
from autograd_probe.capture.forward.layers import kind_of_layer
from autograd_probe.capture.guard import Part, in_bulk
from autograd_probe.capture.naming import variables
from autograd_probe.capture.naming.trees import family, holds, members_of, parameters_of
from autograd_probe.capture.naming.variables import PASSING, Found, Variable
from autograd_probe.source.lines import Origin

T = TypeVar("T")

SEARCHES_FOR_A_NAME = 8
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


class KnownModule:
    """A module's record, with what each of its calls needs to know."""

    def __init__(self, module: nn.Module, record: events.Module) -> None:
        self.module = weakref.ref(module)
        self.record = record
        self.is_opaque = internals.is_opaque(module)
        self.kind = None if self.is_opaque else kind_of_layer(module)
        self.has_fast_path = isinstance(
            module, (nn.MultiheadAttention, nn.TransformerEncoder, nn.TransformerEncoderLayer)
        )
        self.is_ddp = isinstance(module, nn.parallel.DistributedDataParallel)


class Names(Part):
    def setup(self) -> None:
        self.modules: dict[int, KnownModule] = {}
        self._own_names: dict[int, str] = {}
        self._roots: list[KnownModule] = []
        # Named after its class while it was being built, and until the first backward open to a better name
        self.provisional: dict[events.Module, int] = {}
        self.unconfirmed: set[events.Module] = set()  # named by an earlier block, and not yet called in this one
        self.chosen: dict[int, tuple[weakref.ref[Any], str]] = {}
        self._known_by_name: dict[str, KnownModule] = {}
        self._attached: dict[int, tuple[weakref.ref[nn.Module], events.Change]] = {}

    def inherit(self, earlier: Names) -> None:
        self.modules, self.chosen, self._known_by_name = earlier.modules, earlier.chosen, earlier._known_by_name
        self._roots = earlier._roots
        self.unconfirmed = {known.record for known in self._roots}

    def are_all_alive(self) -> bool:
        return bool(self._roots) and all(known.module() is not None for known in self._roots)

    def _drop(self, root: events.Module) -> None:
        """A module that has had no part in this block's backwards gives up its names."""
        self.provisional.pop(root, None)
        self._roots = [known for known in self._roots if known.record is not root]
        self.modules = {key: known for key, known in self.modules.items() if known.record.root is not root}
        self._known_by_name = {
            name: known for name, known in self._known_by_name.items() if known.record.root is not root
        }
        self.recorder.parameters.drop(root)

    # Modules

    def known(self, module: nn.Module) -> KnownModule | None:
        known = self.modules.get(id(module))
        return known if known is not None and known.module() is module else None

    def module(self, module: nn.Module) -> KnownModule | None:
        """None for a module that holds no parameter and is not part of one that does."""
        if known := self.known(module):
            root = known.record.root
            if not self.provisional.get(root):
                return known
            self.provisional[root] -= 1
        elif (running := self.thread.running) is not None and (outer := self.known(running)):
            self._adopt(running, outer.record.name, outer.record.parent, set())
            if known := self.known(module):
                return known
        parameters = {id(tensor) for _, tensor in parameters_of(module)}
        if not parameters:
            return known
        found = self._search(module)
        candidates = [v for v in found if issubclass(type(v.value), nn.Module)]
        owners = [v for v in candidates if holds(v.value, module)]
        if not owners and not known:  # such as model[:2], which is new and whose layers are not
            for variable in sorted(candidates, key=self.preference):
                if parameters <= {id(tensor) for _, tensor in parameters_of(variable.value)}:
                    self.adopt_root(variable, found)
                    return None
        self.adopt_root(min(owners, key=self.preference, default=Variable(PASSING, "self", module, None)), found)
        return self.known(module)

    def _search(self, wanted: object) -> Found:
        """The libraries' frames count only where the user's have no good name."""
        found = variables.search(Origin.USER)
        if not any(v.name != "self" and holds(v.value, wanted) for v in found):
            found += [v._replace(rank=PASSING + 1 + v.rank) for v in variables.search(Origin.LIBRARY, depth=2)]
        return found

    def preference(self, variable: Variable) -> tuple[bool, bool, int, int]:
        module = variable.value
        return not self._chosen(module), variable.name == "self", variable.rank, -sum(1 for _ in family(module))

    def _chosen(self, subject: object) -> str | None:
        reference, name = self.chosen.get(id(subject), (None, None))
        return name if reference is not None and reference() is subject else None

    @in_bulk
    def adopt_root(self, root: Variable, found: Found) -> None:
        own = {id(v.value): v for v in found if issubclass(type(v.value), nn.Module)}
        self._own_names = {key: v.name for key, v in own.items() if v.rank == variables.ASSIGNED and v.name != "self"}
        known = self.known(root.value)
        if known and known.record.root in self.provisional and root.name != "self":
            self._drop(known.record.root)
            known = None
        if known:
            self._adopt(root.value, known.record.name, known.record.parent, set())
        else:
            name = type(root.value).__name__ if root.name == "self" else root.name
            record = self._adopt(root.value, self._unused(self._chosen(root.value) or name), None, set())
            record.spelled = root.spelled
            is_stand_in = root.name == "self" and not self._chosen(root.value)
            record.is_beyond_search = is_stand_in and found.is_partial
            if is_stand_in and not self.recorder.backward.latest_freeing:
                self.provisional[record] = SEARCHES_FOR_A_NAME
        self._own_names = {}

    def _unused(self, name: str) -> str:
        """A name passes on to a new object once the old one is gone."""
        if (known := self._known_by_name.get(name)) and known.record in self.unconfirmed:
            self._drop(known.record)
        candidate, number = name, 1
        while (known := self._known_by_name.get(candidate)) and known.module() is not None:
            number += 1
            candidate = f"{name}#{number}"
        return candidate

    def _adopt(self, module: nn.Module, name: str, parent: events.Module | None, seen: set[int]) -> events.Module:
        seen.add(id(module))
        known = self.known(module)
        if known is None:
            old = self._known_by_name.get(name)
            record = old.record if old else events.Module(name, "", parent)
            if old is not None and (displaced := old.module()) is not None:
                self.modules.pop(id(displaced), None)
            if old is None and parent is not None:
                parent.children.append(record)
            record.type, record.is_container = type(module).__name__, isinstance(module, _CONTAINERS[:2])
            reference, change = self._attached.pop(id(module), (None, None))
            record.attached = change if reference is not None and reference() is module else None
            known = self.modules[id(module)] = self._known_by_name[name] = KnownModule(module, record)
            if known.is_ddp:
                self.recorder.distributed.introduce(record)
            if parent is None:
                self._roots = [*(root for root in self._roots if root.record is not record), known]
                self.recorder.emit(events.Introduced(record))
        record = known.record
        for key, tensor in internals.own_parameters(module):
            if tensor.is_leaf:
                self.recorder.parameters.bind(self.tensors.leaf(tensor), tensor, f"{record.name}.{key}", record)
        for suffix, child, registered in members_of(module):
            if id(child) not in seen and self._may_adopt(child, record):
                element = isinstance(module, _CONTAINERS) and parent is None
                own = self._chosen(child) or (self._own_names.get(id(child)) if element else None)
                if suffix[1:] in internals.WRAPPER_KEYS:
                    self._merge(child, record, seen)
                else:
                    self._adopt(child, own or record.name + suffix, record, seen).registered = registered
        return record

    def _may_adopt(self, child: nn.Module, parent: events.Module) -> bool:
        known = self.known(child)
        if known and known.record.root in self.provisional and known.record.root is not parent.root:
            self._drop(known.record.root)
            return True
        return known is None or known.record.parent is parent or known.record is parent

    def _merge(self, inner: nn.Module, wrapper: events.Module, seen: set[int]) -> None:
        """A wrapper such as torch.compile's adds nothing to names."""
        self.modules[id(inner)] = KnownModule(inner, wrapper)
        wrapper.type = type(inner).__name__
        self._adopt(inner, wrapper.name, wrapper.parent, seen)

    def note_attached(self, parent: nn.Module, key: str, child: nn.Module | None, change: events.Change) -> None:
        if child is None or dict(internals.own_children(parent)).get(key) is child:
            return
        if len(self._attached) > 100_000:
            self._attached = {key: entry for key, entry in self._attached.items() if entry[0]() is not None}
        self._attached[id(child)] = weakref.ref(child), change
        if (old := dict(internals.own_children(parent)).get(key)) is not None:
            newer = dict(parameters_of(child))
            for path, tensor in parameters_of(old):
                if path in newer and newer[path] is not tensor:
                    self.tensors.leaf(tensor).successor = self.tensors.leaf(newer[path])

    # Optimizers, and names that the user chooses

    def of_optimizer(self, optimizer: Optimizer) -> events.Optimizer:
        record, found = events.Optimizer(type(optimizer).__name__, type(optimizer).__name__), self._search(optimizer)
        named = [variable for variable in found if variable.name != "self" and holds(variable.value, optimizer)]
        if best := min(named, key=lambda variable: variable.rank, default=None):
            record.name, record.spelled = best.name, best.spelled
        chosen = self._chosen(optimizer)
        record.name, record.is_beyond_search = chosen or record.name, found.is_partial and not (best or chosen)
        return record

    def choose(self, subject: nn.Module | Optimizer, name: str) -> None:
        self.chosen[id(subject)] = weakref.ref(subject), name
        if isinstance(subject, nn.Module) and (known := self.known(subject)):
            old, known.record.is_beyond_search = known.record.name, False
            self.recorder.parameters.rename(old, name)
            for new, member in rename_below(self._known_by_name, old, name):
                member.record.name = new


def rename_below(table: dict[str, T], old: str, new: str) -> list[tuple[str, T]]:
    """Move the entries at and below the name `old`, and return them under their new keys."""
    keys = [key for key in table if key == old or key.startswith((f"{old}.", f"{old}["))]
    moved = [(new + key[len(old) :], table.pop(key)) for key in keys]
    table.update(moved)
    return moved
