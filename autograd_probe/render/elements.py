"""Tells frozen parameters from trainable ones, and counts their elements."""

import math

from autograd_probe.render.tree import Branch, walk

_FROZEN_STATES = frozenset({"through", "frozen"})


def is_frozen(branch: Branch) -> bool:
    """Tell whether all its parameters are. Where a report doesn't say, their cells decide."""
    return all(_is_frozen_parameter(leaf) for leaf in walk([branch]) if leaf.parameter)


def _is_frozen_parameter(leaf: Branch) -> bool:
    assert leaf.parameter is not None and leaf.routing is not None
    if leaf.parameter.trainable is not None:
        return not leaf.parameter.trainable
    return not leaf.routing.gets_gradient and any(cell.state in _FROZEN_STATES for cell in leaf.routing.cells)


def elements(branches: list[Branch]) -> int:
    return sum(math.prod(leaf.parameter.shape) for leaf in walk(branches) if leaf.parameter)


def trainable_and_frozen(model: Branch) -> tuple[int, int]:
    sizes = {False: 0, True: 0}  # by whether they are frozen
    for leaf in walk([model]):
        if leaf.parameter:
            sizes[_is_frozen_parameter(leaf)] += math.prod(leaf.parameter.shape)
    return sizes[False], sizes[True]


def element_counts(tree: list[Branch]) -> list[str]:
    """Return a sentence for each outermost module that is partly frozen, if it is known of all its parameters."""
    sentences = []
    for model in tree:
        if any(leaf.parameter.trainable is None for leaf in walk([model]) if leaf.parameter):
            continue
        trainable, frozen = trainable_and_frozen(model)
        if trainable > 0 and frozen > 0:
            sentences.append(f"{model.name} has {trainable:,} trainable and {frozen:,} frozen elements")
    return sentences
