"""Finds each loss, model and optimizer of the earlier run in the later one, where it may have another name."""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import replace
from typing import Generic, TypeVar

from autograd_probe.render.cells import routings
from autograd_probe.render.locations import leading, split_source
from autograd_probe.render.tree import Branch, module_tree, walk
from autograd_probe.report_data import History, Loss, Report, Site, Update

T = TypeVar("T")

_LINE_SUFFIX = re.compile(r"@\d+")  # as in `loss@14`


class Pairing(Generic[T]):
    """Pairs the items of two lists by the first key on which they agree. Items with equal keys pair in their order."""

    def __init__(self, old: Iterable[T], new: Iterable[T], *keys: Callable[[T], Hashable]) -> None:
        self.pairs: list[tuple[T, T]] = []
        self.gone, self.added = list(old), list(new)
        for key in keys:
            self._pair_by(key)

    def _pair_by(self, key: Callable[[T], Hashable]) -> None:
        """A key that is false, such as an empty one, says nothing and pairs with none."""
        waiting: dict[Hashable, deque[T]] = defaultdict(deque)
        for item in self.added:
            waiting[key(item)].append(item)
        for item in self.gone:
            own_key = key(item)
            if own_key and waiting[own_key]:
                self.pairs.append((item, waiting[own_key].popleft()))
        paired = {id(item) for pair in self.pairs for item in pair}
        self.gone = [item for item in self.gone if id(item) not in paired]
        self.added = [item for item in self.added if id(item) not in paired]


def code_at(site: Site | None) -> str:
    """Return the underlined code without its spaces, which is the same wherever the line has moved to."""
    if site is None:
        return ""
    _, underlined, _ = split_source(leading(site))
    return "".join(underlined.split())


def without_line(loss: str) -> str:
    """Return what stays of a loss's name when its code is moved or laid out anew. A name may be source text."""
    return "".join(_LINE_SUFFIX.sub("", loss).split())


class _Names(dict[str, str]):
    """Maps earlier names to later ones. A name that is not in it stays as it is."""

    def __missing__(self, name: str) -> str:
        return name

    def of(self, names: Iterable[str]) -> list[str]:
        return [self[name] for name in names]

    def keyed(self, values: Mapping[str, T]) -> dict[str, T]:
        return {self[name]: value for name, value in values.items()}


class Renaming:
    def __init__(self, old: Report, new: Report) -> None:
        self._renamed: list[tuple[str, str]] = []  # by the author, and not by a line that moved
        self._losses, self._parts, self._optimizers = _Names(), _Names(), _Names()
        self._pair_losses(old, new)
        self._pair_models(old, new)
        self._pair_optimizers(old, new)

    def sentences(self) -> list[str]:
        return [f"{earlier} is now named {later}" for earlier, later in self._renamed]

    def _pair_losses(self, old: Report, new: Report) -> None:
        pairing = Pairing(
            old.losses,
            new.losses,
            lambda loss: (without_line(loss.name), code_at(loss.site), frozenset(loss.reaches)),
            lambda loss: (without_line(loss.name), code_at(loss.site)),
            lambda loss: (without_line(loss.name), frozenset(loss.reaches)),
            lambda loss: without_line(loss.name),
            lambda loss: code_at(loss.site),
        )
        # A sum that no variable holds is named by its code, so its name changes with each of its terms.
        roots = [[loss for loss in losses if loss.root] for losses in (pairing.gone, pairing.added)]
        pairs = pairing.pairs
        if list(map(len, roots)) == [1, 1] and _trains_the_same(roots[0][0], roots[1][0]):
            pairs.append((roots[0][0], roots[1][0]))
        for earlier, later in pairs:
            self._losses[earlier.name] = later.name
            if without_line(earlier.name) != without_line(later.name):
                self._renamed.append((earlier.name, later.name))
        taken = {loss.name for loss in new.losses}
        for loss in old.losses:
            if loss.name in taken and loss.name not in self._losses:  # another has moved to its line
                self._losses[loss.name] = f"the earlier {loss.name}"

    def _pair_models(self, old: Report, new: Report) -> None:
        old_models, new_models = (module_tree(report, routings(report, [])) for report in (old, new))
        for earlier, later in Pairing(old_models, new_models, lambda model: model.name, _layout).pairs:
            if earlier.name != later.name:
                self._renamed.append((earlier.name, later.name))
                for part, counterpart in zip(walk([earlier]), walk([later]), strict=True):
                    self._parts[part.name] = counterpart.name

    def _pair_optimizers(self, old: Report, new: Report) -> None:
        owned = {id(update): frozenset(self._parts.of(owned_by(update, old))) for update in old.updates}
        owned |= {id(update): frozenset(owned_by(update, new)) for update in new.updates}
        pairing = Pairing(old.updates, new.updates, lambda update: update.optimizer, lambda update: owned[id(update)])
        for earlier, later in pairing.pairs:
            if earlier.optimizer != later.optimizer:
                self._renamed.append((earlier.optimizer, later.optimizer))
                self._optimizers[earlier.optimizer] = later.optimizer

    def applied_to(self, old: Report) -> Report:
        """Return the earlier report, with the later names in all that is compared."""
        losses, parts, optimizers = self._losses, self._parts, self._optimizers
        history = old.history
        return replace(
            old,
            findings=[
                replace(each, losses=losses.of(each.losses), parameters=parts.of(each.parameters))
                for each in old.findings
            ],
            losses=list(map(self._loss, old.losses)),
            updates=[replace(each, optimizer=optimizers[each.optimizer]) for each in old.updates],
            modules=[replace(each, name=parts[each.name], parent=parts[each.parent]) for each in old.modules],
            parameters=[
                replace(
                    each, name=parts[each.name], module=parts[each.module], optimizers=optimizers.of(each.optimizers)
                )
                for each in old.parameters
            ],
            history=History(
                history.iterations,
                gradients=parts.keyed(history.gradients),
                updates=parts.keyed(history.updates),
                shares={losses[term]: parts.keyed(by_part) for term, by_part in history.shares.items()},
            ),
        )

    def _loss(self, loss: Loss) -> Loss:
        losses, parts, optimizers = self._losses, self._parts, self._optimizers
        return replace(
            loss,
            name=losses[loss.name],
            terms=losses.of(loss.terms),
            subtracted=losses.of(loss.subtracted),
            reaches=parts.of(loss.reaches),
            fates=[replace(fate, parameters=parts.of(fate.parameters), by=optimizers[fate.by]) for fate in loss.fates],
            norms=parts.keyed(loss.norms),
            nan_norms=parts.of(loss.nan_norms),
            infinite_norms=parts.of(loss.infinite_norms),
        )


def owned_by(update: Update, report: Report) -> list[str]:
    return [parameter.name for parameter in report.parameters if update.optimizer in parameter.optimizers]


def _trains_the_same(earlier: Loss, later: Loss) -> bool:
    """Tell whether two losses with other names and other code have a term or a parameter in common."""
    return not set(earlier.terms).isdisjoint(later.terms) or not set(earlier.reaches).isdisjoint(later.reaches)


def _layout(model: Branch) -> Hashable:
    """Return a key that is equal for models that differ only in their own name."""
    layout = []
    for part in walk([model]):
        shape = tuple(part.parameter.shape) if part.parameter else None
        layout.append((part.name.removeprefix(model.name), part.type, shape))
    return tuple(layout)
