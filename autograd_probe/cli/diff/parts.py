"""Names a set of parameters in a few words, by the largest modules that it fills."""

from collections.abc import Container, Iterable

from autograd_probe.render.cells import routings
from autograd_probe.render.endings import by_ending
from autograd_probe.render.patterns import Patterns, covered
from autograd_probe.render.strings import some
from autograd_probe.render.tree import Branch, module_tree, walk
from autograd_probe.report_data import Report

_MOST_NAMES = 4


class Parts:
    def __init__(self, report: Report) -> None:
        self.tree = module_tree(report, routings(report, []))
        self._children_first = list(walk(self.tree))[::-1]
        self._names = [branch.name for branch in self._children_first]
        self._patterns = Patterns(self._names)

    def named(self, parameters: Iterable[str], opened: Container[str] = ()) -> str:
        """The modules in `opened` are named by their parts, even if these fill them."""
        wanted = set(parameters)
        filled: dict[Branch, bool] = {}
        for branch in self._children_first:
            if branch.parameter:
                filled[branch] = branch.name in wanted
            else:
                filled[branch] = branch.name not in opened and all(filled[child] for child in branch.children)
        largest = [branch.name for branch in walk(self.tree, lambda branch: not filled[branch]) if filled[branch]]
        patterns = covered([*largest, *sorted(wanted.difference(self._names))], self._patterns)
        if len(patterns) <= _MOST_NAMES:
            return ", ".join(patterns)
        return some([pattern for pattern, _ in by_ending(patterns, self._names)], _MOST_NAMES)
