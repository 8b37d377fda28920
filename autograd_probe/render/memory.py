"""Sums the bytes that were saved for backward, by module and by line."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from autograd_probe.render.locations import brief_location, leading
from autograd_probe.render.patterns import Patterns, family_patterns, template
from autograd_probe.render.table import Row
from autograd_probe.render.tree import OWN_PARAMETERS, Branch
from autograd_probe.report_data import Module, Report, Saved, Site
from autograd_probe.words import byte_size, counted

OUTSIDE_ROWS = "in other layers and in the code between layers"

_MOST_MODELS = 8
_MOST_LAYERS = 8


@dataclass
class SavingLine:
    """What one line saved in all the modules that run it."""

    site: Site | None
    fate: str  # such as "freed by train.py:31"
    bytes: int = 0
    tensors: int = 0
    modules: list[str] = field(default_factory=list)  # the largest first
    layers: str = ""  # those modules in a few words

    @property
    def source(self) -> str:
        return leading(self.site).source.strip() if self.site else ""

    def place(self, home: str = "") -> str:
        return brief_location(self.site, home) if self.site else "unseen lines"


def saving_lines(report: Report) -> list[SavingLine]:
    """Return the lines that saved the most first. A line whose tensors met different ends comes once for each."""
    lines = _lines_of(report.memory)
    if not lines:
        return []
    patterns = Patterns({module.name for module in report.modules} | {entry.module for entry in report.memory})
    for line in lines:
        if line.modules:
            line.layers = _in_few_words(line.modules, patterns)
    return lines


def _in_few_words(modules: list[str], patterns: Patterns) -> str:
    """Name the first module, together with those that differ from it only in a number, and count the others."""
    family = [name for name in modules if template(name) == template(modules[0])]
    pattern, named = next(entry for entry in family_patterns(family, patterns) if modules[0] in entry[1])
    if len(modules) > len(named):
        return f"{pattern} and {len(modules) - len(named):,} more"
    return pattern


def _lines_of(entries: Iterable[Saved]) -> list[SavingLine]:
    lines: dict[object, SavingLine] = {}
    for entry in entries:
        site = _deepest(entry.site)
        place = site and (leading(site).file, leading(site).line)
        line = lines.setdefault((place, _fate(entry)), SavingLine(site, _fate(entry)))
        line.bytes += entry.bytes
        line.tensors += entry.tensors
        if entry.module and entry.module not in line.modules:
            line.modules.append(entry.module)
    return sorted(lines.values(), key=lambda line: -line.bytes)


def _deepest(site: Site | None) -> Site | None:
    """The user's one call of a library's model says nothing about where in it the memory goes."""
    if site is None or site.library is None:
        return site
    return Site(**vars(site.library))


def _fate(entry: Saved) -> str:
    if entry.freed:
        return f"freed by {brief_location(entry.freed)}"
    if entry.retained:
        return f"retained by {brief_location(entry.retained)}"
    return "not freed"


def other_lines(lines: list[SavingLine]) -> str:
    """Sum up the lines that a view has no room for."""
    return f"and {byte_size(sum(line.bytes for line in lines))} at {counted(len(lines), 'more line')}"


class SavedByModule:
    """Sums up what the modules' own operations saved, each in the backward for which that was most."""

    def __init__(self, report: Report) -> None:
        self._report = report
        self._own = {module.name: module for module in report.modules}
        self.bytes = {module.name: module.saved_bytes for module in report.modules}  # with all that is inside it
        self.tensors = {module.name: module.saved_tensors for module in report.modules}
        self._children: dict[str, list[str]] = defaultdict(list)
        known = set()
        parents = {}
        for module in self._own.values():
            parents[module.name] = module.parent if module.parent in known else ""
            known.add(module.name)
            if module.name:
                self._children[parents[module.name]].append(module.name)
        for name, parent in reversed(parents.items()):  # children before their parents
            if parent:
                self.bytes[parent] += self.bytes[name]
                self.tensors[parent] += self.tensors[name]

    def children(self, name: str) -> list[str]:
        """Return those that saved anything. The outermost modules are the children of the empty name."""
        return [child for child in self._children[name] if self.tensors[child]]

    def within(self, names: Iterable[str]) -> list[Module]:
        """Return these modules and all inside them whose own operations saved anything."""
        found = [name for name in names if name in self._own]
        for name in found:  # the list grows as it is read
            found += self.children(name)
        return [self._own[name] for name in found if self._own[name].saved_tensors]

    def in_branches(self, branches: list[Branch]) -> list[Module]:
        return self.within(branch.name for branch in branches if not branch.parameter and branch.type != OWN_PARAMETERS)

    def size_of(self, branches: list[Branch]) -> int:
        return sum(module.saved_bytes for module in self.in_branches(branches))

    def largest_line(self, modules: list[Module]) -> SavingLine | None:
        """Return the line that saved most in these modules. Lines are known only for the largest backward."""
        names = {module.name for module in modules}
        lines = _lines_of(entry for entry in self._report.memory if entry.module in names)
        if lines and sum(line.bytes for line in lines) == sum(module.saved_bytes for module in modules):
            return lines[0]
        return None


def saved_in_rows(report: Report, rows: list[Row]) -> list[str]:
    """Return the flow table's column of saved memory, or nothing if that was not counted."""
    if not any(module.saved_tensors for module in report.modules):
        return []
    saved = SavedByModule(report)
    sizes = [saved.size_of(row.branches) for row in rows]
    return [byte_size(size) if size else "-" for size in sizes]


def saved_outside_rows(report: Report, rows: list[Row]) -> list[str]:
    """Return a sentence on what the column of saved memory leaves out, such as activations, if it does."""
    saved = SavedByModule(report)
    rest = sum(module.saved_bytes for module in report.modules) - sum(saved.size_of(row.branches) for row in rows)
    if rest <= 0:
        return []
    return [f"{byte_size(rest)} more was saved {OUTSIDE_ROWS}"]


def saved_for_backward(report: Report, depth: int | None = None) -> list[tuple[str, str, str]]:
    """List each outermost module with its saved bytes and its count of tensors, and then where in it those are.

    That is its largest layers, with those that differ only in a number taken together, or with `depth`, its modules
    down to that level.
    """
    saved = SavedByModule(report)
    models = sorted(saved.children(""), key=lambda name: -saved.bytes[name])[:_MOST_MODELS]
    rows = []
    for model in models:
        if depth or not saved.children(model):
            rows += [(name, saved.bytes[name], saved.tensors[name]) for name in _unfolded(saved, model, depth or 1)]
        else:
            rows.append((f"{model} (in all)", saved.bytes[model], saved.tensors[model]))
            rows += _largest_layers(report, model, saved.within([model]), max(_MOST_LAYERS // len(models), 2))
    return [(name, byte_size(size), counted(count, "tensor")) for name, size, count in rows]


def _unfolded(saved: SavedByModule, model: str, depth: int) -> Iterator[str]:
    pending = [(model, 1)]
    while pending:
        name, level = pending.pop()
        yield name
        if level < depth:
            pending += [(child, level + 1) for child in reversed(saved.children(name))]


def _largest_layers(report: Report, model: str, layers: list[Module], most: int) -> list[tuple[str, int, int]]:
    """A module with children counts here only for its own operations, so the rows add up to the model's."""
    parents = {module.parent for module in report.modules}
    patterns = Patterns(module.name for module in report.modules)
    families: dict[object, dict[str, Module]] = defaultdict(dict)
    for layer in layers:
        families[template(layer.name), layer.type][layer.name] = layer
    rows = []
    for family in families.values():
        for pattern, names in family_patterns(list(family), patterns):
            members = [family[name] for name in names]
            kind = "its own code" if names[0] in parents else members[0].type
            size, count = sum(each.saved_bytes for each in members), sum(each.saved_tensors for each in members)
            rows.append((f"{pattern} ({kind})" if kind else pattern, size, count))
    rows.sort(key=lambda row: -row[1])
    if len(rows) > most + 1:
        _, sizes, counts = zip(*rows[most:], strict=True)
        rows[most:] = [(f"the rest of {model}", sum(sizes), sum(counts))]
    return rows
