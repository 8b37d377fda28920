"""Gives each leaf its record: under its module's name, or else that of a variable that holds it."""

from __future__ import annotations

from torch import Tensor, nn

from autograd_probe import events
from autograd_probe.capture import internals
from autograd_probe.capture.guard import Part
from autograd_probe.capture.naming import variables
from autograd_probe.capture.naming.names import SEARCHES_FOR_A_NAME, rename_below
from autograd_probe.capture.naming.trees import family, parameters_of
from autograd_probe.capture.records import Leaf
from autograd_probe.capture.tensors import shape_of
from autograd_probe.source.lines import Origin, Stack
from autograd_probe.source.syntax import text_at


class Parameters(Part):
    def setup(self) -> None:
        self._by_name: dict[str, events.Parameter] = {}
        self._leaves: dict[events.Parameter, Leaf] = {}
        self._misses = 0

    def inherit(self, earlier: Parameters) -> None:
        self._by_name, self._leaves = earlier._by_name, earlier._leaves

    def drop(self, root: events.Module) -> None:
        self.tensors.made += 1
        for parameter in root.all_parameters():
            self._by_name.pop(parameter.name, None)
            if leaf := self._leaves.pop(parameter, None):
                leaf.record = None

    def rename(self, old: str, new: str) -> None:
        """The module that held them."""
        for name, parameter in rename_below(self._by_name, old, new):
            parameter.name = name

    def bind(self, leaf: Leaf, tensor: Tensor, name: str, module: events.Module | None) -> events.Parameter:
        if leaf.record is not None and not leaf.record.anonymous and (leaf.record.module or module is None):
            return leaf.record
        record = self._by_name.get(name)
        if record is None:
            record = self._by_name[name] = leaf.record or events.Parameter(name)
            record.name, record.module = name, module
            record.anonymous = record.is_beyond_search = False
            record.is_input = not leaf.is_parameter and module is None and not record.owners
            if module is not None:
                module.parameters.append(record)
        elif (old := self._leaves.get(record)) is not None and old is not leaf and not leaf.twin:
            if leaf.is_parameter and old.storage is not None and old.storage() is not None:
                old.record = None  # still alive, so it needs a name of its own
        if not leaf.twin:
            self._leaves[record] = leaf
            record.attached, record.frozen, record.unfrozen = leaf.attached, leaf.first_frozen, leaf.unfrozen
        record.shape = shape_of(tensor)
        leaf.record = record
        self.tensors.made += 1
        return record

    def ask_running_module(self, leaf: Leaf) -> None:
        """For a tensor that took its place during the forward: a lazy module's, or FSDP's."""
        leaf.searched = True
        running = self.thread.running
        for module in family(running) if running is not None and leaf.is_parameter else ():
            for key, tensor in internals.own_parameters(module):
                if id(tensor) == leaf.key and (known := self.recorder.names.known(module)):
                    name = f"{known.record.name}.{key}"
                    leaf.twin = any(hasattr(type(caller), "unshard") for caller in self.recorder.modules.running())
                    self.bind(leaf, tensor, name, known.record)
                    return

    def of(
        self, tensors: list[Tensor], fallback: list[str] | None = None, *, are_trained: bool = False
    ) -> list[events.Parameter]:
        """`fallback` has a name for each, in case no variable holds it. What is trained is worth a deeper search."""
        leaves = [self.tensors.leaf(tensor) for tensor in tensors]
        if missing := [tensor for tensor, leaf in zip(tensors, leaves, strict=True) if leaf.record is None]:
            is_partial = self._find(missing, are_trained)
            for index, (tensor, leaf) in enumerate(zip(tensors, leaves, strict=True)):
                if leaf.record is None:
                    name = fallback[index] if fallback else self._unnamed(leaf, tensor)
                    record = self.bind(leaf, tensor, name, None)
                    record.anonymous, record.is_beyond_search = True, is_partial and leaf.is_parameter
        return [leaf.record for leaf in leaves if leaf.record]

    def _find(self, tensors: list[Tensor], are_trained: bool = False) -> bool:
        """True if some may lie beyond the search."""
        wanted = {id(tensor) for tensor in tensors}
        only_inputs = not are_trained and not any(isinstance(tensor, nn.Parameter) for tensor in tensors)
        searches = (
            [(Origin.USER, 0), (Origin.USER, 2)]
            if only_inputs
            else [(Origin.USER, variables.DEEPEST), (Origin.LIBRARY, 2)]
        )
        is_partial = False
        # Inputs are new in each iteration, so a search that keeps failing is given up.
        for origin, depth in searches[: 1 if only_inputs and self._misses >= SEARCHES_FOR_A_NAME else 2]:
            found = variables.search(origin, depth=depth)
            roots = [] if only_inputs else [v for v in found if issubclass(type(v.value), nn.Module)]
            for root in sorted(roots, key=self.recorder.names.preference):
                if held := wanted.intersection(id(tensor) for _, tensor in parameters_of(root.value)):
                    self.recorder.names.adopt_root(root, found)
                    wanted -= held
            for variable in found:
                if id(variable.value) in wanted:
                    self.bind(self.tensors.leaf(variable.value), variable.value, variable.name, None)
                    wanted.discard(id(variable.value))
            if not wanted:
                return False
            is_partial |= origin is Origin.USER and found.is_partial
        self._misses += only_inputs
        return is_partial

    def _unnamed(self, leaf: Leaf, tensor: Tensor) -> str:
        made: Stack | None = leaf.cuts[0].stack if leaf.cuts else None
        return (made and text_at(made.user, 40)) or ("unnamed parameter" if leaf.is_parameter else "unnamed input")

    def in_mask(self, mask: int) -> list[events.Parameter]:
        return list({leaf.record: None for leaf in self.tensors.leaves_in(mask) if leaf.record})

    def name_all_in(self, mask: int) -> None:
        """For leaves that are not in hand, such as those behind a cut."""
        wanted = {leaf.key: leaf for leaf in self.tensors.leaves_in(mask) if not leaf.record and not leaf.sought}
        for leaf in wanted.values():
            leaf.sought = True
        if any(leaf.is_parameter for leaf in wanted.values()):
            values = [v.value for v in variables.search(Origin.USER)]
            held = [t for v in values if issubclass(type(v), nn.Module) for _, t in parameters_of(v)]
            if tensors := [t for t in (*values, *held) if id(t) in wanted and issubclass(type(t), Tensor)]:
                self._find(tensors)
