"""Gives modules and optimizers the names that they have in the user's code.

A module that is met for the first time is sought among the variables of the running frames. The best variable that
holds it, itself or somewhere inside, becomes a root, and everything in that root is named after it.
"""

from __future__ import annotations

import collections
import itertools
import weakref
from typing import Any

from torch import nn
from torch.optim import Optimizer

from autograd_probe import events
from autograd_probe.capture.internals.distributed import flat_parameter_of
from autograd_probe.capture.internals.modules import (
    WRAPPER_KEYS,
    has_fast_path,
    is_opaque,
    is_traced_whole,
    kind_of_layer,
    own_children,
    own_parameters,
)
from autograd_probe.capture.naming import frames, variables
from autograd_probe.capture.naming.directory import Directory
from autograd_probe.capture.naming.flat_pieces import FlatPieces
from autograd_probe.capture.naming.parameter_records import ParameterRecords, rename_below
from autograd_probe.capture.naming.private_names import public_name
from autograd_probe.capture.naming.trees import family, holds, members_of, parameters_of
from autograd_probe.capture.naming.variables import ASSIGNED, PASSING, Found, Variable
from autograd_probe.capture.state.part import Part, locked, without_gc
from autograd_probe.source.holders import ranked_holders
from autograd_probe.source.lines import Origin

SEARCHES_FOR_A_NAME = 8
NUMBERS_TRIED = 8  # of the names `net#2`, `net#3` and so on, before a new one is made
MOST_ATTACHMENTS = 100_000  # beyond which those of dead modules are swept out


class KnownModule:
    """A module's record, with what each of its calls needs to know."""

    def __init__(self, module: nn.Module, record: events.Module) -> None:
        self.module = weakref.ref(module)
        self.record = record
        self.is_opaque = is_opaque(module)
        self.kind = None if self.is_opaque else kind_of_layer(module)  # of a plain layer's one operation
        self.has_fast_path = has_fast_path(module)
        self.is_ddp = isinstance(module, nn.parallel.DistributedDataParallel)


class Names(Part):
    parameters: ParameterRecords
    directory: Directory
    flat_pieces: FlatPieces

    def setup(self) -> None:
        self.modules: dict[int, KnownModule] = {}  # by the module's id
        self.ddp_models: dict[events.Module, None] = {}
        # Roots that are named after their class, since they were met while being built. Until the first backward,
        # each has so many searches left for a better name.
        self.provisional: dict[events.Module, int] = {}
        self.unconfirmed: set[events.Module] = set()  # roots named by an earlier block, and not yet called in this one
        self._roots: dict[events.Module, KnownModule] = {}
        self._numbered: dict[str, collections.deque[str]] = collections.defaultdict(collections.deque)
        self._by_name: dict[str, KnownModule] = {}
        self._chosen: dict[int, tuple[weakref.ref[Any], str]] = {}  # with p.name(), by the subject's id
        self._attached: dict[int, tuple[weakref.ref[nn.Module], events.Change]] = {}  # to a parent, by the child's id
        self._variable_names: dict[int, str] = {}  # of modules, while a root is being adopted

    def inherit(self, earlier: Names) -> None:
        self.modules = earlier.modules
        self.ddp_models = earlier.ddp_models
        self._roots = earlier._roots
        self._numbered = earlier._numbered
        self._by_name = earlier._by_name
        self._chosen = earlier._chosen
        self.unconfirmed = set(self._roots)

    def are_all_alive(self) -> bool:
        return bool(self._roots) and all(known.module() is not None for known in self._roots.values())

    def live_modules(self) -> list[tuple[nn.Module, events.Module]]:
        pairs = [(known.module(), known.record) for known in list(self.modules.values())]
        return [(module, record) for module, record in pairs if module is not None]

    # Finding a module's name

    def known(self, module: nn.Module) -> KnownModule | None:
        known = self.modules.get(id(module))
        if known is None or known.module() is not module:
            return None
        return known

    def module(self, module: nn.Module) -> KnownModule | None:
        """Name the module if need be. One that holds no parameter, and is not part of one that does, gets no name."""
        known = self.known(module) or self._within_running_module(module)
        if known is not None:
            if not self.provisional.get(known.record.root):
                return known
            self.provisional[known.record.root] -= 1
        parameter_ids = _parameter_ids(module)
        if not parameter_ids:
            return known
        found = self._search(module)
        candidates = _modules_among(found)
        holders = [variable for variable in candidates if holds(variable.value, module)]
        if not holders and not known:  # such as model[:2], which is new and whose layers are not
            for variable in sorted(candidates, key=self.preference):
                if parameter_ids <= _parameter_ids(variable.value):
                    self.adopt_root(variable, found)
                    return None
        nameless = Variable(PASSING, "self", module, None)
        self.adopt_root(min(holders, key=self.preference, default=nameless), found)
        return self.known(module)

    def _within_running_module(self, module: nn.Module) -> KnownModule | None:
        """A module may have been added to the running one since that was named."""
        running = self.thread.module
        if running is None:
            return None
        outer = self.known(running)
        if outer is None:
            return None
        # A forward may build a criterion anew at each call, and going through all of the running module is slow.
        if id(module) not in self._attached and not own_parameters(module) and not own_children(module):
            return None
        self._adopt(running, outer.record.name, outer.record.parent, set())
        return self.known(module)

    def _search(self, wanted: object) -> Found:
        """Search the user's frames, and those of libraries only where the user has no good name."""
        found = self.directory.search([wanted])
        if not any(variable.name != "self" and holds(variable.value, wanted) for variable in found):
            in_libraries = self.directory.search([wanted], Origin.LIBRARY, depth=2)
            found += [variable._replace(rank=PASSING + 1 + variable.rank) for variable in in_libraries]
        return found

    def preference(self, variable: Variable) -> tuple[bool, bool, int, int]:
        """The key by which the best root sorts first: a chosen name, then a real one, then the largest module."""
        module = variable.value
        size = sum(1 for _ in family(module))
        return not self._chosen_name(module), variable.name == "self", variable.rank, -size

    def _chosen_name(self, subject: object) -> str | None:
        reference, name = self._chosen.get(id(subject), (None, None))
        if reference is None or reference() is not subject:
            return None
        return name

    # Naming a root and all that is in it

    @without_gc
    @locked
    def adopt_root(self, root: Variable, found: Found) -> None:
        by_id = {id(variable.value): variable for variable in _modules_among(found)}
        self._variable_names = {
            key: variable.name
            for key, variable in by_id.items()
            if variable.rank == ASSIGNED and variable.name != "self"
        }
        known = self.known(root.value)
        if known and known.record.root in self.provisional and root.name != "self":
            self._drop(known.record.root)
            known = None
        if known:
            self._adopt(root.value, known.record.name, known.record.parent, set())
        else:
            self._adopt_new_root(root, found)
        self._variable_names = {}

    def _adopt_new_root(self, root: Variable, found: Found) -> None:
        name = self._chosen_name(root.value) or public_name(root, found)
        is_stand_in = name == "self"
        if is_stand_in:
            name = type(root.value).__name__
        record = self._adopt(root.value, self._unused_name(name), None, set())
        record.spelled = root.spelled
        record.is_beyond_search = is_stand_in and found.is_partial
        if is_stand_in and not self.context.latest_freeing_backward:
            self.provisional[record] = SEARCHES_FOR_A_NAME

    def _unused_name(self, name: str) -> str:
        """Return the name, or `name#2` and so on. A name passes on to a new module once the old one is gone."""
        bearer = self._by_name.get(name)
        if bearer and bearer.record in self.unconfirmed:
            self._drop(bearer.record)
        if self._is_free(name):
            return name
        numbered = self._numbered[name]
        for candidate in list(itertools.islice(numbered, NUMBERS_TRIED)):
            numbered.rotate(-1)  # so that each gets its turn
            if self._is_free(candidate):
                return candidate
        numbered.append(f"{name}#{len(numbered) + 2}")
        return numbered[-1]

    def _is_free(self, name: str) -> bool:
        return name not in self._by_name or self._by_name[name].module() is None

    def _adopt(self, module: nn.Module, name: str, parent: events.Module | None, seen: set[int]) -> events.Module:
        """Name the module, its parameters and its members, as far as they have no names yet."""
        seen.add(id(module))
        record = (self.known(module) or self._register(module, name, parent)).record
        for key, tensor in own_parameters(module):
            if tensor.is_leaf:
                self.parameters.bind(self.tensors.leaf(tensor), tensor, f"{record.name}.{key}", record)
        # In `model = nn.Sequential(encoder, head)`, the parts keep the names of their own variables.
        is_outermost_container = parent is None and isinstance(module, (nn.ModuleList, nn.ModuleDict, nn.Sequential))
        for suffix, child, is_registered in members_of(module):
            if id(child) in seen or not self._may_adopt(child, record):
                continue
            if suffix[1:] in WRAPPER_KEYS:
                self._merge(child, record, seen)
                continue
            own_name = self._chosen_name(child)
            if is_outermost_container:
                own_name = own_name or self._variable_names.get(id(child))
            self._adopt(child, own_name or record.name + suffix, record, seen).registered = is_registered
        flat = flat_parameter_of(module)
        if flat is not None:
            self.flat_pieces.name(flat, self._record_of)
        return record

    def _record_of(self, module: nn.Module) -> events.Module | None:
        known = self.known(module)
        return known.record if known else None

    def _register(self, module: nn.Module, name: str, parent: events.Module | None) -> KnownModule:
        old = self._by_name.get(name)
        if old is None:
            record = events.Module(name, "", parent)
            if parent is not None:
                parent.children.append(record)
        else:
            record = old.record
            displaced = old.module()
            if displaced is not None:
                self.modules.pop(id(displaced), None)
        record.type = type(module).__name__
        record.is_container = isinstance(module, (nn.ModuleList, nn.ModuleDict))
        record.attached = None
        reference, change = self._attached.pop(id(module), (None, None))
        if reference is not None and reference() is module:
            record.attached = change
        known = self.modules[id(module)] = self._by_name[name] = KnownModule(module, record)
        if known.is_ddp:
            self.ddp_models[record] = None
        if parent is None:
            self._roots[record] = known
            self.context.emit(events.Introduced(record))
        return known

    def _may_adopt(self, child: nn.Module, parent: events.Module) -> bool:
        """A module that two others share keeps its first name, unless that was provisional."""
        known = self.known(child)
        if known is None:
            return True
        if known.record.root in self.provisional and known.record.root is not parent.root:
            self._drop(known.record.root)
            return True
        return known.record.parent is parent or known.record is parent

    def _merge(self, inner: nn.Module, wrapper: events.Module, seen: set[int]) -> None:
        """A wrapper such as torch.compile's adds nothing to names, and shares its record with the module inside."""
        known = self.modules[id(inner)] = KnownModule(inner, wrapper)
        if known.is_ddp and not is_traced_whole(inner):
            self.ddp_models[wrapper] = None
        wrapper.type = type(inner).__name__
        self._adopt(inner, wrapper.name, wrapper.parent, seen)

    def _drop(self, root: events.Module) -> None:
        """Take the names from a root that has had no part in this block's backwards."""
        self.provisional.pop(root, None)
        self._roots.pop(root, None)
        self.modules = {key: known for key, known in self.modules.items() if known.record.root is not root}
        self._by_name = {name: known for name, known in self._by_name.items() if known.record.root is not root}
        self.parameters.drop(root)

    def note_attached(self, parent: nn.Module, key: str, child: nn.Module, change: events.Change) -> None:
        """A module is about to become `parent.key`. Its parameters succeed those of a module that it replaces."""
        old = dict(own_children(parent)).get(key)
        if old is child:
            return
        if len(self._attached) > MOST_ATTACHMENTS:
            self._attached = {key: entry for key, entry in self._attached.items() if entry[0]() is not None}
        self._attached[id(child)] = weakref.ref(child), change
        if old is None:
            return
        successors = dict(parameters_of(child))
        for path, tensor in parameters_of(old):
            if path in successors and successors[path] is not tensor:
                self.tensors.leaf(tensor).successor = self.tensors.leaf(successors[path])

    # Optimizers, and names that the user chooses

    def of_optimizer(self, optimizer: Optimizer, built: events.Change | None) -> events.Optimizer:
        """Make a record for the optimizer. If no variable holds it, it is named after its class."""
        record = events.Optimizer(type(optimizer).__name__, type(optimizer).__name__)
        found = self._search(optimizer)
        best = _best_holder(optimizer, found)
        if best is None:  # a submodule may keep its own optimizer
            in_submodules = variables.search(Origin.USER, is_glance=True, enters_submodules=True)
            found += in_submodules
            best = _best_holder(optimizer, in_submodules) or _hidden_variable(optimizer, built)
        if best is not None:
            record.name = public_name(best, found)
            record.spelled = best.spelled
        chosen = self._chosen_name(optimizer)
        record.name = chosen or record.name
        record.is_beyond_search = found.is_partial and not (best or chosen)
        return record

    def choose(self, subject: nn.Module | Optimizer, name: str) -> None:
        self._chosen[id(subject)] = weakref.ref(subject), name
        if not isinstance(subject, nn.Module):
            return
        known = self.known(subject)
        if known is not None:
            old_name = known.record.name
            known.record.is_beyond_search = False
            self.parameters.rename_module(old_name, name)
            for new_name, member in rename_below(self._by_name, old_name, name):
                member.record.name = new_name


def _best_holder(optimizer: Optimizer, found: Found) -> Variable | None:
    holders = [variable for variable in found if variable.name != "self" and holds(variable.value, optimizer)]
    return min(holders, key=lambda variable: variable.rank, default=None)


def _hidden_variable(optimizer: Optimizer, built: events.Change | None) -> Variable | None:
    """Return the variable to which the source assigns the optimizer, if a function keeps its variables hidden."""
    if built is None or not any(map(frames.is_hidden, frames.running((Origin.USER,)))):
        return None
    spellings = [holder.spelled for holder in ranked_holders(built.stack) if holder.spelled]
    if not spellings:
        return None
    return Variable(ASSIGNED, spellings[0].removeprefix("self."), optimizer, None, spellings[0])


def _modules_among(found: Found) -> list[Variable]:
    return [variable for variable in found if issubclass(type(variable.value), nn.Module)]


def _parameter_ids(module: nn.Module) -> set[int]:
    return {id(tensor) for _, tensor in parameters_of(module)}
