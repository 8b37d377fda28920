"""Tells which norms changed more than tenfold, and on which modules."""

from collections import defaultdict
from collections.abc import Mapping

from autograd_probe.cli.diff.parts import Parts
from autograd_probe.cli.diff.readings import Change, Samples, lasting_changes
from autograd_probe.render.measures import joint_norm, norms_of, number
from autograd_probe.render.tree import Branch, walk
from autograd_probe.render.trends import as_floats
from autograd_probe.report_data import Loss, Report, Series

_ByModule = dict[Branch, tuple[Samples, Samples]]  # in the earlier run and in the later


class Norms:
    def __init__(self, old: Report, new: Report) -> None:
        self._old, self._new = old, new
        self._parts = Parts(new)
        # A single bias may get only rounding noise, so a layer counts as a whole.
        self._modules = [each for each in walk(self._parts.tree) if not (each.parameter and each.parameter.module)]
        self._norms = {
            "gradient norm": self._in_history(old.history.gradients, new.history.gradients),
            "update / weight": self._in_history(old.history.updates, new.history.updates),
        }
        earlier = {loss.name: loss for loss in old.losses}
        for loss in new.losses:
            if loss.name in earlier and not (loss.terms and earlier[loss.name].terms):  # a sum follows its terms
                self._norms[f"gradient norm of {loss.name}"] = self._of_term(earlier[loss.name], loss)

    def scope(self) -> str:
        """Say in which iterations the norms were compared."""
        compared = {at for norm in self._norms.values() for was, now in norm.values() for at in was.keys() & now}
        if not compared:
            return "Norms were not compared: the runs have none for the same layer and iteration."
        if len(compared) == 1:
            return f"Norms were compared in iteration {min(compared):,}."
        return f"Norms were compared in {len(compared):,} iterations from {min(compared):,} to {max(compared):,}."

    def changes(self) -> list[str]:
        # Where one term alone trains a module, its gradient is the module's, and is not told twice.
        names: dict[str, str] = {}
        for name, norm in self._norms.items():
            for predicate in self._predicates(norm):
                names.setdefault(predicate, name)
        return [f"{name} {predicate}" for predicate, name in names.items()]

    def _in_history(self, old: Mapping[str, Series], new: Mapping[str, Series]) -> _ByModule:
        shared = [module for module in self._modules if module.name in old and module.name in new]
        return {each: (_samples(old[each.name], self._old), _samples(new[each.name], self._new)) for each in shared}

    def _of_term(self, earlier: Loss, later: Loss) -> _ByModule:
        """Without a history, as after a backward with no step, there are still the latest iteration's norms."""
        old, new = self._old, self._new
        by_module = self._in_history(old.history.shares.get(later.name, {}), new.history.shares.get(later.name, {}))
        was, now = norms_of(earlier), norms_of(later)
        if by_module or not was or not now or old.iterations != new.iterations:
            return by_module
        latest = max(new.iterations - 1, 0)
        for module in self._modules:
            names = [name for name in _parameters_in([module]) if name in was and name in now]
            if names:
                before, after = (joint_norm([norms[name] for name in names]) for norms in (was, now))
                by_module[module] = {latest: before}, {latest: after}
        return by_module

    def _predicates(self, norm: _ByModule) -> list[str]:
        """Say how the norm changed, on the innermost modules, with the starkest as an example."""
        by_words: dict[str, dict[Branch, Change]] = defaultdict(dict)
        for module, (old, new) in norm.items():
            for change in lasting_changes(old, new):
                by_words[change.words].setdefault(module, change)
        predicates = []
        for words, changed in by_words.items():
            innermost = [module for module in changed if not any(part in changed for part in walk(module.children))]
            starkest = max(innermost, key=lambda module: changed[module].factor)
            _, iteration, was, now = changed[starkest]
            example = f"{number(was)} -> {number(now)} in iteration {iteration:,}"
            if len(innermost) > 1:
                example = f"such as {starkest.name}: {example}"
            predicates.append(f"{words} on {self._parts.named(_parameters_in(innermost))} ({example})")
        return predicates


def _samples(series: Series, report: Report) -> Samples:
    values = zip(report.history.iterations, as_floats(series), strict=True)
    return {iteration: value for iteration, value in values if value is not None}


def _parameters_in(modules: list[Branch]) -> list[str]:
    return [leaf.name for leaf in walk(modules) if leaf.parameter]
