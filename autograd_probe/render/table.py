"""Builds the flow table, from which every view starts. Its columns are losses and its rows are modules."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from autograd_probe.render.cells import Routing, routings
from autograd_probe.render.columns import Column, choose_columns
from autograd_probe.render.elements import elements, is_frozen, trainable_and_frozen
from autograd_probe.render.endings import by_ending
from autograd_probe.render.patterns import Patterns, family_patterns, template
from autograd_probe.render.tree import Branch, module_tree, walk
from autograd_probe.report_data import Report

MOST_ROWS = 30
_SCATTERED = 4  # frozen parts in this many rows and modules are the base of a model with adapters


@dataclass(eq=False)
class Row:
    """A row holds one module or parameter, or several, all of whose parameters have the same routing."""

    name: str
    branches: list[Branch]
    routing: Routing

    def parameters(self) -> list[str]:
        return [branch.name for branch in walk(self.branches) if branch.parameter]


@dataclass
class Table:
    columns: list[Column]
    rows: list[Row]
    tree: list[Branch]


def flow_table(report: Report, loss: str | None = None, depth: int | None = None) -> Table:
    check_depth(depth)
    columns = choose_columns(report, loss)
    tree = module_tree(report, routings(report, columns))
    rows = _rows(tree, depth or 0)
    if depth is None:
        rows = _with_frozen_bases(rows, tree)
    if depth is None and len(rows) > MOST_ROWS:
        rows = _merge_alike(rows)
    return Table(columns, rows, tree)


def rows_by_name(report: Report) -> dict[str, list[str]]:
    """Return the parameters in each row of the table, as it is without any option."""
    return {row.name: row.parameters() for row in flow_table(report).rows}


def check_depth(depth: int | None) -> None:
    if depth is not None and (type(depth) is not int or depth < 1):
        raise ValueError(f"depth is {depth!r}; use 1 for the outermost modules, 2 for their children, and so on")


def shown_rows(table: Table, depth: int | None) -> list[Row]:
    """Choose the rows for a view that can't scroll. Those with the rarest states stay, so an odd one is never lost."""
    if depth or len(table.rows) <= MOST_ROWS:
        return table.rows
    states = {row: tuple(cell.state for cell in row.routing.cells) for row in table.rows}
    frequency = Counter(states.values())
    rarest_first = sorted(table.rows, key=lambda row: frequency[states[row]])
    kept = set(rarest_first[:MOST_ROWS])
    return [row for row in table.rows if row in kept]


def largest_alike(tree: list[Branch], depth: int) -> list[Branch]:
    """Return the largest branches that have one routing throughout, but unfold all down to the level `depth`."""

    def opens(branch: Branch) -> bool:
        return bool(branch.children) and (branch.routing is None or branch.level < depth)

    return [branch for branch in walk(tree, opens) if not opens(branch)]


def _rows(tree: list[Branch], depth: int) -> list[Row]:
    branches = largest_alike(tree, depth)
    groups: dict[object, dict[str, Branch]] = defaultdict(dict)
    for branch in branches:
        key: object = (template(branch.name), branch.parameter is None, branch.routing)
        if branch.level <= depth:  # it was asked for, so it shares its row with no other
            key = branch
        groups[key][branch.name] = branch
    patterns = Patterns(branch.name for branch in walk(tree))
    rows = []
    for group in groups.values():
        for pattern, names in family_patterns(list(group), patterns):
            members = [group[name] for name in names]
            assert members[0].routing is not None
            rows.append(Row(pattern, members, members[0].routing))
    position = {branch: index for index, branch in enumerate(branches)}
    return sorted(rows, key=lambda row: position[row.branches[0]])


def _with_frozen_bases(rows: list[Row], tree: list[Branch]) -> list[Row]:
    """Shorten the rows of each model whose frozen and trainable parts alternate, as they do with adapters."""
    model_of = {branch: model for model in tree for branch in walk([model])}
    parent_of = {child: branch for branch in walk(tree) for child in branch.children}
    by_model = defaultdict(list)
    for row in rows:
        models = {model_of[branch] for branch in row.branches}
        if len(models) == 1:
            by_model[models.pop()].append(row)
    replaced: dict[Row, list[Row]] = {}  # a model's new rows take the place of its first
    for model, own in by_model.items():
        if len(own) <= _SCATTERED:
            continue
        frozen: list[Row] = []
        others: list[Row] = []
        for row in own:
            group = frozen if all(map(is_frozen, row.branches)) else others
            group.append(row)
        parents = {parent_of[branch] for row in frozen for branch in row.branches}
        if others and min(len(frozen), len(parents)) >= _SCATTERED:
            replaced |= {row: [] for row in own}
            replaced[own[0]] = [*_adapter_rows(others, model), *_base_rows(frozen, model)]
    return [new for row in rows for new in replaced.get(row, [row])]


def _adapter_rows(rows: list[Row], model: Branch) -> list[Row]:
    all_names = [branch.name for branch in walk([model])]
    joined = []
    for alike in _by_routing(rows):
        by_name = {row.name: row for row in alike}
        names_of = {row.name: [branch.name for branch in row.branches] for row in alike}
        for name, members in by_ending(names_of, all_names):
            joined.append(_joined(name, [by_name[member] for member in members]))
    # Two groups that fare differently may get one pattern, and the history knows a row by its name.
    uses = Counter(row.name for row in joined)
    for row in joined:
        if uses[row.name] > 1:
            row.name = f"{row.branches[0].name} and {len(row.branches) - 1:,} more"
    return joined


def _base_rows(rows: list[Row], model: Branch) -> list[Row]:
    """Give the frozen parts a row for each routing. The largest is named after the model, and comes last."""
    *small, largest = sorted(_by_routing(rows), key=lambda alike: sum(elements(row.branches) for row in alike))
    trainable, frozen = trainable_and_frozen(model)
    words = "frozen base" if frozen > trainable else "frozen parts"
    if small:
        words = f"rest of the {words}"
    return [*(_joined(_and_more(alike), alike) for alike in small), _joined(f"{model.name} ({words})", largest)]


def _by_routing(rows: list[Row]) -> list[list[Row]]:
    alike: dict[Routing, list[Row]] = defaultdict(list)
    for row in rows:
        alike[row.routing].append(row)
    return list(alike.values())


def _joined(name: str, rows: list[Row]) -> Row:
    return Row(name, [branch for row in rows for branch in row.branches], rows[0].routing)


def _and_more(rows: list[Row]) -> str:
    if len(rows) == 1:
        return rows[0].name
    return f"{rows[0].name} and {len(rows) - 1:,} more"


def _merge_alike(rows: list[Row]) -> list[Row]:
    """Join rows of one routing though their names don't match, the commonest first, until the table is short."""
    table = {row: row for row in rows}  # a joined row takes the place of its first member
    for alike in sorted(_by_routing(rows), key=len, reverse=True):
        if len(table) > MOST_ROWS:
            table[alike[0]] = _joined(_and_more(alike), alike)
            for row in alike[1:]:
                del table[row]
    return list(table.values())
