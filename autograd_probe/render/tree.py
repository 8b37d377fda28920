"""Arranges modules and parameters in one tree, where each branch knows whether all of it has the same routing."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from autograd_probe.render.cells import Routing
from autograd_probe.report_data import Parameter, Report

OWN_PARAMETERS = "own parameters"  # the type of a branch that has a module's name, but not its submodules


@dataclass(eq=False)
class Branch:
    """A branch is a parameter, or a module that holds parameters."""

    name: str
    type: str = ""
    level: int = 1  # 1 for the outermost
    parameter: Parameter | None = None
    children: list[Branch] = field(default_factory=list)
    routing: Routing | None = None  # None if its parameters' routings differ
    size: int = 0  # the number of parameters in it

    @property
    def holder(self) -> str:
        """The name by which the report's edges refer to this parameter: its module's, or else its own."""
        assert self.parameter is not None
        return self.parameter.module or self.name

    def has_submodules(self) -> bool:
        return any(child.parameter is None for child in self.children)


def module_tree(report: Report, routings: dict[str, Routing]) -> list[Branch]:
    """Return the outermost branches. Anything whose parent is unknown is one of them."""
    top = Branch("", level=0)
    modules: dict[str, Branch] = {}
    for module in report.modules:
        if module.name and module.name not in modules:
            parent = modules.get(module.parent, top)
            modules[module.name] = Branch(module.name, module.type, parent.level + 1)
            parent.children.append(modules[module.name])
    described = {parameter.name: parameter for parameter in report.parameters}
    for name, routing in routings.items():
        parameter = described.get(name) or Parameter(name)
        parent = modules.get(parameter.module, top)
        parent.children.append(Branch(name, "", parent.level + 1, parameter, routing=routing, size=1))
    for branch in [*reversed(modules.values()), top]:  # children before their parents
        branch.children = [child for child in branch.children if child.size]
        branch.size = sum(child.size for child in branch.children)
        branch.routing = shared_routing(branch.children)
    return top.children


def shared_routing(branches: list[Branch]) -> Routing | None:
    """Return the routing that all these branches have, if there is one."""
    distinct = {branch.routing for branch in branches}
    return distinct.pop() if len(distinct) == 1 else None


def walk(branches: list[Branch], opens: Callable[[Branch], bool] = lambda _: True) -> Iterator[Branch]:
    """Yield parents before their children, going only into the branches that `opens` accepts."""
    pending = branches[::-1]
    while pending:
        branch = pending.pop()
        yield branch
        if branch.children and opens(branch):
            pending += reversed(branch.children)
