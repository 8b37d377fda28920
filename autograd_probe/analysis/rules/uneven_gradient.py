"""Notes a gradient that vanishes or explodes on its way from the loss through the layers."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Iterator, Mapping

from autograd_probe import events
from autograd_probe.analysis.rule import Rule
from autograd_probe.analysis.sites import present, site, stack_of
from autograd_probe.analysis.wording import names_of
from autograd_probe.report_data import Finding

FACTOR = 1e4  # between the two ends
FEWEST_LAYERS = 4
SAMPLES = 3  # the latest, in each of which it has to hold
STEADY = 0.75  # of the steps from one depth to the next have to go the same way, so that one odd layer is no trend

Size = tuple[float, events.Parameter]  # the root mean square of a weight's gradient


class UnevenGradient(Rule):
    code = "uneven-gradient"
    rank = 33
    gives_only_notes = True

    def verdicts(self, is_final: bool) -> Iterator[Finding]:
        columns = [column for column in self.program.history.columns if column.has_norms][-SAMPLES:]
        if len(columns) < SAMPLES:
            return
        for depths in self._layers_by_depth().values():
            latest = _profile(depths, columns[-1].gradient_of())
            slope = _slope(latest)
            if slope and all(_slope(_profile(depths, column.gradient_of())) == slope for column in columns[:-1]):
                yield self._finding(latest, grows=slope == 1)

    def _layers_by_depth(self) -> dict[events.Module, dict[int, list[events.Module]]]:
        """For each model, return its layers by the length of their shortest way from a loss."""
        losses = self.program.losses
        losses.join_links()
        targets = collections.defaultdict(list)
        for link, _ in losses.links.values():
            if link.cut is None:
                targets[link.source].append(link.target)
        depths: dict[events.Module | events.Parameter | None, int] = {None: 0}
        queue = list(depths)
        for source in queue:  # the list grows as we go
            fresh = [target for target in dict.fromkeys(targets[source]) if target not in depths]
            depths.update(dict.fromkeys(fresh, depths[source] + 1))
            queue += fresh
        models: dict[events.Module, dict[int, list[events.Module]]] = {}
        for layer, depth in depths.items():
            if isinstance(layer, events.Module):
                models.setdefault(layer.root, {}).setdefault(depth, []).append(layer)
        return models

    def _finding(self, profile: list[Size], grows: bool) -> Finding:
        (first, near), (last, far) = profile[0], profile[-1]
        factor = max(last / first, first / last)
        if grows:
            help = "start the weights smaller, or add normalisation"
        else:
            help = "use activations that don't saturate, with an initialisation to match, or add residual connections"
        return self.finding(
            "note",
            f"the gradient {'grows' if grows else 'shrinks'} by a factor of {factor:.0e} on its way from {near.name} "
            f"to {far.name}, over {len(profile)} layers",
            sites=present(site(stack_of(far.attached), "created", f"its gradient's elements are about {last:.0e}")),
            parameters=names_of([near, far]),
            help=[help],
        )


def _profile(depths: dict[int, list[events.Module]], norms: Mapping[events.Parameter, float]) -> list[Size]:
    """Return the largest gradient of a matrix at each depth. Biases and gains have scales of their own."""
    profile = []
    for _, layers in sorted(depths.items()):
        weights = [each for layer in layers for each in layer.parameters if len(each.shape) > 1 and each in norms]
        sizes = [(norms[each] / math.sqrt(math.prod(each.shape) or 1), each) for each in weights]
        usable = [size for size in sizes if 0 < size[0] < math.inf]
        if usable:
            profile.append(max(usable, key=lambda size: size[0]))
    return profile


def _slope(profile: list[Size]) -> int:
    """Return 1 if the gradient explodes with depth, -1 if it vanishes, and otherwise 0."""
    if len(profile) < FEWEST_LAYERS:
        return 0
    sizes = [size for size, _ in profile]
    rising = sum(later > earlier for earlier, later in itertools.pairwise(sizes)) / (len(sizes) - 1)
    if sizes[-1] > FACTOR * sizes[0] and rising >= STEADY:
        return 1
    if sizes[0] > FACTOR * sizes[-1] and rising <= 1 - STEADY:
        return -1
    return 0
