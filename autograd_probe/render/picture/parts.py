"""Folds the module tree into the boxes of a picture.

The table's rows won't do: `layers.{0-46,48-95}` lies on both sides of `layers.47`, and the rows of a LoRA model
interleave in every block. So a repeated block stays whole here, and alike neighbours join only where nothing
different lies between them.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import cached_property

from autograd_probe.render.cells import Outcome, Routing
from autograd_probe.render.patterns import template
from autograd_probe.render.picture.order import levels
from autograd_probe.render.tree import OWN_PARAMETERS, Branch, shared_routing, walk
from autograd_probe.report_data import Edge

_DEEPEST = 16


@dataclass(eq=False)
class Part:
    """A part is the group of modules that are drawn as one box."""

    branches: list[Branch]

    @cached_property
    def routings(self) -> list[Routing]:
        return list(dict.fromkeys(branch.routing for branch in walk(self.branches, _is_mixed) if branch.routing))

    def repeats_one_block(self) -> bool:
        return len(set(map(_likeness, self.branches))) == 1

    def states(self, column: int) -> set[str]:
        """Return every state that this column's gradient has somewhere in the box."""
        return {outcome.state for routing in self.routings for outcome, _ in routing.cells[column].outcomes}

    def best_states(self) -> frozenset[str]:
        """Return the states that lead the box's cells, in all columns."""
        return frozenset(cell.state for routing in self.routings for cell in routing.cells)

    def columns_cut_at(self, place: str, limit: int) -> set[int]:
        """Return the columns, of the first `limit`, that this line cuts off from something in the box."""
        cut = Outcome("cut", "", place)
        cells = [entry for routing in self.routings for entry in enumerate(routing.cells[:limit])]
        return {index for index, cell in cells if any(outcome == cut for outcome, _ in cell.outcomes)}

    def columns_applied_by(self, optimizer: str, limit: int | None = None) -> list[int]:
        """Return the columns, of the first `limit`, whose gradient this optimizer applied in the box."""
        columns = set()
        for routing in self.routings:
            for index, cell in enumerate(routing.cells[:limit]):
                if any(outcome.state == "applied" and outcome.by == optimizer for outcome, _ in cell.outcomes):
                    columns.add(index)
        return sorted(columns)


@dataclass(eq=False)
class _Unit:
    """A unit is a branch that is not opened any further. A box holds one or more of them."""

    branch: Branch
    parent: Branch | None
    likeness: Hashable  # equal for units that may share a box


def foldings(tree: list[Branch], edges: list[Edge], depth: int, most: int) -> Iterator[list[Part]]:
    """Yield ways to fold, from the most faithful to ever tighter ones. The last is a single box."""
    deepest = max((branch.level for branch in walk(tree)), default=0)
    if depth > _DEEPEST:
        yield _by_neighbours(_units(tree, depth), edges, depth)
    for level in range(min(depth, deepest, _DEEPEST), -1, -1):
        units = _units(tree, level)
        yield _by_neighbours(units, edges, level)
    # From here on a family of blocks is one box, however its members differ.
    family_sizes = Counter((unit.parent, template(unit.branch.name)) for unit in units)
    for unit in units:
        if family_sizes[unit.parent, template(unit.branch.name)] > 2:
            unit.likeness = template(unit.branch.name)
    yield _by_neighbours(units, edges, 0)
    yield _grouped(units, lambda unit: (unit.parent, unit.likeness))
    parts = _grouped(units, lambda unit: unit.likeness)
    while most:
        yield _with_rest_joined(parts, most)
        most //= 2


def holders(branches: list[Branch]) -> Iterator[str]:
    """Yield the names by which the report's edges refer to these branches."""
    return (leaf.holder for leaf in walk(branches) if leaf.parameter)


def _is_mixed(branch: Branch) -> bool:
    return branch.routing is None


def _likeness(branch: Branch) -> Hashable:
    """Return a key that is equal for branches with one routing, or whose insides match name for name."""
    if branch.routing:
        return branch.routing
    insides = [inner for inner in walk([branch], _is_mixed) if inner.routing]
    return frozenset((template(inner.name.removeprefix(branch.name)), inner.routing) for inner in insides)


def _units(tree: list[Branch], depth: int) -> list[_Unit]:
    """Open the tree down to `depth`, and further where routings differ, but leave repeated blocks whole."""
    units = []
    pending: list[Branch | None] = [None]
    for parent in pending:  # the list grows as it is read
        children = _with_own_parameters_joined(parent) if parent else tree
        family_sizes = Counter((template(child.name), child.type) for child in children)
        for child in children:
            family_size = family_sizes[template(child.name), child.type]
            is_indexed = child.name.rpartition(".")[2].isdigit()
            is_block = family_size > 2 or (family_size == 2 and is_indexed)
            opens = child.level < depth or (_is_mixed(child) and not is_block)
            if opens and child.has_submodules():
                pending.append(child)
            else:
                units.append(_Unit(child, parent, _likeness(child)))
    return units


def _with_own_parameters_joined(module: Branch) -> list[Branch]:
    """Edges don't tell a module's own parameters apart, so those share a box."""
    own = [child for child in module.children if child.parameter]
    if len(own) < 2:
        return module.children
    joined = Branch(module.name, OWN_PARAMETERS, module.level + 1, children=own, size=len(own))
    joined.routing = shared_routing(own)
    return [joined, *(child for child in module.children if not child.parameter)]


def _by_neighbours(units: list[_Unit], edges: list[Edge], depth: int) -> list[Part]:
    """Join alike units, unless the gradient passes something different on its way from one to the other."""
    outermost = Counter(template(unit.branch.name) for unit in units if unit.parent is None)

    def kind(unit: _Unit) -> Hashable:
        shape = template(unit.branch.name)
        if unit.branch.level <= depth or (unit.parent is None and outermost[shape] < 3):
            return unit
        return (unit.parent or shape, unit.likeness)

    kinds = {unit: kind(unit) for unit in units}
    unit_of = {name: unit for unit in units for name in holders([unit.branch])}
    after = defaultdict(list)
    for edge in edges:
        if edge.source in unit_of and edge.target in unit_of:
            after[unit_of[edge.source]].append(unit_of[edge.target])
    entries = [unit_of[edge.target] for edge in edges if not edge.source and edge.target in unit_of]
    # Every edge between kinds leads to a later stage, so joining within a stage adds no cycle.
    stage = levels([*entries, *units], after, lambda source, target: kinds[source] != kinds[target])
    return _grouped(units, lambda unit: (kinds[unit], stage[unit]))


def _grouped(units: list[_Unit], key: Callable[[_Unit], Hashable]) -> list[Part]:
    groups = defaultdict(list)
    for unit in units:
        groups[key(unit)].append(unit.branch)
    return [Part(branches) for branches in groups.values()]


def _with_rest_joined(parts: list[Part], most: int) -> list[Part]:
    """Keep the parts whose states are rarest, since an odd one is what the reader is looking for."""
    if len(parts) <= most:
        return parts
    states = {part: part.best_states() for part in parts}
    frequency = Counter(states.values())
    rarest_first = sorted(parts, key=lambda part: frequency[states[part]])
    kept = set(rarest_first[: most - 1])
    rest = Part([branch for part in parts if part not in kept for branch in part.branches])
    return [*(part for part in parts if part in kept), rest]
