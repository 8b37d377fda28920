"""Chooses the rows of the heat maps: the finest layers that fit, in the order in which the model lists them."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from autograd_probe.render.patterns import template
from autograd_probe.render.tree import Branch, walk
from autograd_probe.report_data import Series

_FEWEST_BUNDLES = 4  # with less room than this, a long list of layers stays one row

Values = list[float | None]


@dataclass(eq=False)
class Layer:
    """A layer is one module, or a bundle of neighbours where there is no room for each."""

    branches: list[Branch]
    is_final: bool = False  # it will not be opened

    @property
    def name(self) -> str:
        first, last = self.branches[0].name, self.branches[-1].name
        if len(self.branches) == 1:
            return first
        parent, _, _ = first.rpartition(".")
        return f"{first} to {last.removeprefix(parent + '.')}"

    def values(self, series: Mapping[str, Series], combine: Callable[..., float]) -> Values:
        """Return nothing if the layer was never read. A bundle has a value where all of its members have one."""
        members = [series[branch.name] for branch in self.branches if branch.name in series]
        values: Values = []
        for sample in zip(*members, strict=True):
            read = [float(value) for value in sample if value is not None]
            if len(read) < len(sample):
                values.append(None)
            elif any(map(math.isnan, read)):
                values.append(math.nan)
            else:
                values.append(combine(read))
        return values


def choose_layers(tree: list[Branch], series: Mapping[str, Series], most: int) -> list[Layer]:
    """Open the largest modules first. Numbered siblings open together or not at all, so that they can be compared."""
    charted: set[Branch] = set()
    for branch in reversed(list(walk(tree))):  # children before their parents
        if branch.name in series or not charted.isdisjoint(branch.children):
            charted.add(branch)
    layers = _bundled([branch for branch in tree if branch in charted], most)
    tensors = sum(branch.size for branch in tree if branch in charted)
    while True:
        families = defaultdict(list)
        for layer in layers:
            if not layer.is_final:
                families[template(layer.name)].append(layer)
        if not families:
            return layers
        family = max(families.values(), key=_tensors_in)
        free = most - len(layers) + len(family)
        fair_share = most * _tensors_in(family) // tensors
        opened = _opened(family, charted, free, fair_share)
        layers = [each for layer in layers for each in opened.get(layer, [layer])]


def _tensors_in(layers: list[Layer]) -> int:
    return sum(branch.size for layer in layers for branch in layer.branches)


def _opened(family: list[Layer], charted: set[Branch], free: int, fair_share: int) -> dict[Layer, list[Layer]]:
    """Return what takes each layer's place. One whose parts are too many gets bundles, in its fair share of rows."""
    parts = {}
    for layer in family:
        layer.is_final = True
        (module,) = layer.branches
        parts[layer] = [Layer([child]) for child in module.children if child in charted]
        # Its own parameters have no series, so only its total shows them.
        if not parts[layer] or any(child.parameter and child not in charted for child in module.children):
            parts[layer].insert(0, layer)
    if sum(map(len, parts.values())) <= free:
        return parts
    room = min(free, fair_share)
    if len(family) > 1 or room < _FEWEST_BUNDLES:
        return {}
    (layer,) = family
    total = [part for part in parts[layer] if part is layer]
    children = [part.branches[0] for part in parts[layer] if part is not layer]
    return {layer: total + _bundled(children, room - len(total))}


def _bundled(branches: list[Branch], most: int) -> list[Layer]:
    size = max(math.ceil(len(branches) / most), 1)
    bundles = [branches[start : start + size] for start in range(0, len(branches), size)]
    return [Layer(bundle, is_final=size > 1) for bundle in bundles]
