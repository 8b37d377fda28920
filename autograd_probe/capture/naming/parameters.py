"""Seeks names for leaves that have none: under the module that holds them, or else as a variable does."""

from __future__ import annotations

import itertools

from torch import Tensor, nn

from autograd_probe import events
from autograd_probe.capture.internals.distributed import gathered_parameters
from autograd_probe.capture.internals.modules import is_fully_sharded, own_parameters
from autograd_probe.capture.naming import frames, variables
from autograd_probe.capture.naming.names import SEARCHES_FOR_A_NAME, Names
from autograd_probe.capture.naming.parameter_records import ParameterRecords
from autograd_probe.capture.naming.trees import family, parameters_of
from autograd_probe.capture.naming.variables import Found
from autograd_probe.capture.state.part import Part, locked
from autograd_probe.capture.state.provenance import Leaf
from autograd_probe.source.lines import Origin
from autograd_probe.source.syntax import text_at

# Whose frames are searched, and how many levels into their objects
_SEARCHES_FOR_PARAMETERS = [(Origin.USER, variables.DEEPEST), (Origin.LIBRARY, 2)]
_SEARCHES_FOR_INPUTS = [(Origin.USER, 0), (Origin.USER, 2)]


class Parameters(Part):
    names: Names
    records: ParameterRecords

    def setup(self) -> None:
        self._inputs_not_found = 0

    def of(
        self, tensors: list[Tensor], fallbacks: list[str] | None = None, *, are_trained: bool = False
    ) -> list[events.Parameter]:
        """Return the leaves' records, naming them if need be.

        `fallbacks` has a name for each, in case no variable holds it. What is trained is worth a deeper search.
        """
        leaves = [self.tensors.leaf(tensor) for tensor in tensors]
        unnamed = [tensor for tensor, leaf in zip(tensors, leaves, strict=True) if leaf.record is None]
        if unnamed:
            unnamed = self._name_gathered(unnamed)
        if unnamed:
            search_was_partial = self._search(unnamed, are_trained)
            for position, (tensor, leaf) in enumerate(zip(tensors, leaves, strict=True)):
                if leaf.record is None:
                    name = fallbacks[position] if fallbacks else _stand_in_name(leaf)
                    record = self.records.bind(leaf, tensor, name, None)
                    record.anonymous = True
                    record.is_beyond_search = search_was_partial and leaf.is_parameter
        return [leaf.record for leaf in leaves if leaf.record]

    def settle(self) -> None:
        """Make all names final. A backward is about to put them in events."""
        self.names.provisional.clear()

    def ask_running_module(self, leaf: Leaf) -> None:
        """Name a parameter that took its place during the forward, as a lazy module's or FSDP's does."""
        leaf.module_was_asked = True
        if self.thread.module is None or not leaf.is_parameter:
            return
        for module in family(self.thread.module):
            for key, tensor in own_parameters(module):
                if id(tensor) != leaf.tensor_id:
                    continue
                known = self.names.known(module)
                if known is not None:
                    leaf.is_unsharded = any(map(is_fully_sharded, _running_modules()))
                    self.records.bind(leaf, tensor, f"{known.record.name}.{key}", known.record)
                    return

    def _name_gathered(self, tensors: list[Tensor]) -> list[Tensor]:
        """Name those that FSDP gathered for a forward which the probe did not see. Return the rest."""
        rest = {id(tensor): tensor for tensor in tensors}
        if not any(isinstance(tensor, nn.Parameter) for tensor in tensors):
            return tensors
        sharded = [module for module, _ in self.names.live_modules() if is_fully_sharded(module)]
        for module, key, tensor in itertools.chain.from_iterable(map(gathered_parameters, sharded)):
            known = self.names.known(module)
            if known is not None and rest.pop(id(tensor), None) is not None:
                leaf = self.tensors.leaf(tensor)
                leaf.is_unsharded = True
                self.records.bind(leaf, tensor, f"{known.record.name}.{key}", known.record)
        return list(rest.values())

    def name_all_in(self, mask: int) -> None:
        """Name leaves whose tensors are not in hand, such as those behind a cut."""
        unnamed = [leaf for leaf in self.tensors.leaves_in(mask) if not leaf.record and not leaf.frames_were_searched]
        for leaf in unnamed:
            leaf.frames_were_searched = True
        if not any(leaf.is_parameter for leaf in unnamed):
            return
        wanted = {leaf.tensor_id for leaf in unnamed}
        values = [variable.value for variable in variables.search(Origin.USER)]
        modules = [value for value in values if issubclass(type(value), nn.Module)]
        values += [tensor for module in modules for _, tensor in parameters_of(module)]
        tensors = [value for value in values if id(value) in wanted and issubclass(type(value), Tensor)]
        if tensors:
            self._search(tensors)

    @locked
    def _search(self, tensors: list[Tensor], are_trained: bool = False) -> bool:
        """Name those that the running frames hold. Return whether the rest may lie beyond a cap on the search."""
        wanted = {id(tensor) for tensor in tensors}
        are_inputs = not are_trained and not any(isinstance(tensor, nn.Parameter) for tensor in tensors)
        searches = _SEARCHES_FOR_PARAMETERS
        if are_inputs:
            searches = _SEARCHES_FOR_INPUTS
            if self._inputs_not_found >= SEARCHES_FOR_A_NAME:  # they are new in each iteration, so stop trying hard
                searches = searches[:1]
        was_partial = False
        for origin, depth in searches:
            if are_inputs:
                found = variables.search(origin, depth=depth)
            else:
                unnamed = [tensor for tensor in tensors if id(tensor) in wanted]
                found = self.names.directory.search(unnamed, origin, depth=depth)
                self._name_in_modules(wanted, found)
            self._name_as_variables(wanted, found)
            if not wanted:
                return False
            was_partial |= origin is Origin.USER and found.is_partial
        self._inputs_not_found += are_inputs
        return was_partial

    def _name_in_modules(self, wanted: set[int], found: Found) -> None:
        roots = [variable for variable in found if issubclass(type(variable.value), nn.Module)]
        for root in sorted(roots, key=self.names.preference):
            held = wanted.intersection(id(tensor) for _, tensor in parameters_of(root.value))
            if held:
                self.names.adopt_root(root, found)
                wanted -= held

    def _name_as_variables(self, wanted: set[int], found: Found) -> None:
        for variable in found:
            if id(variable.value) not in wanted:
                continue
            leaf = self.tensors.leaf(variable.value)
            # A loop over the parameters leaves the last one in its variable, even after that has been replaced.
            if leaf.successor is None or variable.rank < variables.PASSING:
                self.records.bind(leaf, variable.value, variable.name, None)
                wanted.discard(id(variable.value))


def _stand_in_name(leaf: Leaf) -> str:
    """Return the expression that made the leaf from another tensor, if one did."""
    made_at = leaf.cuts[0].stack if leaf.cuts else None
    expression = made_at and text_at(made_at.user, 40)
    if expression:
        return expression
    if leaf.is_parameter:
        return "unnamed parameter"
    return "unnamed input"


def _running_modules() -> list[nn.Module]:
    """Return every module whose call is in progress in this thread, from the frames of the probe's own wrapper."""
    found = (frames.variables_of(frame).get("module") for frame in frames.running((Origin.PROBE,)))
    return [module for module in found if isinstance(module, nn.Module)]
