"""Notices the tensors that a module keeps for itself during a call whose operations are not recorded."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterator

from torch import Tensor, nn

from autograd_probe.capture.internals.code import is_torchs
from autograd_probe.capture.internals.modules import BUFFERS, MODULE_FIELDS
from autograd_probe.capture.naming.trees import family, parameters_of


class Keepers:
    """The modules in a tree that could keep a value of their parameters: all that have any, apart from torch's own."""

    def __init__(self, root: nn.Module) -> None:
        modules = [module for module in family(root) if not is_torchs(type(module)) and parameters_of(module)]
        self._modules = [(weakref.ref(module), _containers_of(module)) for module in modules]

    def contents(self) -> list[int]:
        """Return the ids of all that they hold. This runs twice in each call, so it has to be quick."""
        tables: list[object] = []
        for reference, containers in self._modules:
            module = reference()
            if module is not None:
                attributes = vars(module)
                tables += attributes, *map(attributes.get, containers)
        return list(map(id, gc.get_referents(*tables)))

    def kept_since(self, before: list[int]) -> Iterator[tuple[nn.Module, Tensor]]:
        """Yield the tensors that were not among those contents, each with its module."""
        if self.contents() == before:
            return
        old = set(before)
        for reference, containers in self._modules:
            module = reference()
            if module is None:
                continue
            attributes = vars(module)
            new = [
                each for each in gc.get_referents(attributes, *map(attributes.get, containers)) if id(each) not in old
            ]
            members = gc.get_referents(*(each for each in new if type(each) in (tuple, list, dict)))
            yield from ((module, each) for each in (*new, *members) if type(each) is Tensor)


def _containers_of(module: nn.Module) -> list[str]:
    """Return the names of the attributes into which the module may put a tensor."""
    own = [
        name for name, value in vars(module).items() if name not in MODULE_FIELDS and isinstance(value, (dict, list))
    ]
    return [BUFFERS, *own]
