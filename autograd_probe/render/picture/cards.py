"""Writes the inside of a box of modules: its name, and what became of each loss's gradient there."""

import os
from collections import defaultdict

from autograd_probe.render.cells import MARKS, Routing
from autograd_probe.render.endings import before_last_word, by_ending
from autograd_probe.render.palette import ALARM, FAINT, INK, SHADE
from autograd_probe.render.patterns import Patterns, covered
from autograd_probe.render.picture.diagram import Diagram
from autograd_probe.render.picture.labels import badge, cell, table, text
from autograd_probe.render.picture.parts import Part
from autograd_probe.render.strings import runs, some
from autograd_probe.render.table import largest_alike
from autograd_probe.render.tree import walk
from autograd_probe.report_data import REACHING_STATES
from autograd_probe.words import counted

_CELLS = 4  # badge, loss, mark, state
_MOST_SECTIONS = 3
_MOST_LINES = 6
_MOST_NAMES = 4
_BUNDLED_CUTS = 3  # so many losses that one line cuts off share a line in any box


def look(part: Part, diagram: Diagram) -> str:
    """Tell how a box is drawn: as freed, trained, cleared, unknown, frozen or unreached."""
    states = part.best_states()
    if part in diagram.freed:
        return "freed"
    if (states & REACHING_STATES) - {"cleared", "skipped"}:
        return "trained"
    if states & {"cleared", "skipped"}:
        return "cleared"
    if "unknown" in states:
        return "unknown"
    if states & {"through", "frozen"}:
        return "frozen"
    return "unreached"


def card(part: Part, diagram: Diagram, unlinked: set[str]) -> str:
    """Write a box's label. `unlinked` are the optimizers that have no node, and are named in the box instead."""
    path, title = _title(list(covered([branch.name for branch in part.branches], diagram.patterns)))
    rows = []
    if path:
        rows.append(_whole_row(text(path, colour=FAINT, size=9, columns=48)))
    rows.append(_whole_row(text(title, size=13, bold=True, columns=30)))
    rows.append(_whole_row(text(_kinds(part), colour=FAINT, size=9, columns=48)))
    if part in diagram.saved:
        rows.append(_whole_row(text(diagram.saved[part], size=9, columns=56)))
    if part in diagram.freed:
        rows.append(_whole_row(text("its graph was already freed", colour=ALARM, bold=True)))
    sections = _sections(part)
    for routing, names in list(sections.items())[:_MOST_SECTIONS]:
        if names:
            rule = f'border="1" sides="t" color="{FAINT}" cellpadding="2"'
            if not routing.gets_gradient:
                rule += f' bgcolor="{SHADE}"'
            rows.append(_whole_row(text(names, size=10, bold=True, columns=40), rule))
        rows += _lines(routing, diagram, unlinked)
    if len(sections) > _MOST_SECTIONS:
        more = f"and {counted(len(sections) - _MOST_SECTIONS, 'more group')}; see the table"
        rows.append(_whole_row(text(more, colour=FAINT, size=10)))
    return table(rows)


def _whole_row(content: str, extra: str = "") -> list[str]:
    return [cell(content, span=_CELLS, extra=extra)]


def numbers(columns: list[int]) -> str:
    """Write the numbers on these columns' badges, such as `1–4, 7`."""
    pieces = []
    for run in runs(column + 1 for column in sorted(columns)):
        if len(run) > 2:
            pieces.append(f"{run[0]}–{run[-1]}")
        else:
            pieces += map(str, run)
    return ", ".join(pieces)


def _title(names: list[str]) -> tuple[str, str]:
    """Return the path that the names share and the rest of them. The rest keeps a word: `h.*`, not `*`."""
    if len(names) == 1 and len(names[0]) <= 24:
        return "", names[0]
    paths = [name.split(".") for name in names]
    shared = os.path.commonprefix([before_last_word(path) for path in paths])
    rests = [".".join(path[len(shared) :]) for path in paths]
    return ".".join(shared), some(rests, _MOST_NAMES)


def _kinds(part: Part) -> str:
    """Say what the box holds, such as `12 × Linear, 24 tensors`."""
    first, count = part.branches[0], len(part.branches)
    if count == 1 and first.parameter:
        return f"parameter {first.parameter.shape}"
    if count == 1:
        kind = first.type or "module"
    elif first.type and all(branch.type == first.type for branch in part.branches):
        kind = f"{count:,} × {first.type}"
    else:
        kind = counted(count, "part")
    tensors = sum(branch.size for branch in part.branches)
    return f"{kind}, {counted(tensors, 'tensor')}"


def _sections(part: Part) -> dict[Routing, str]:
    """Return each routing in the box with the names that have it. Those that get gradient come first."""
    if len(part.routings) == 1:
        return {part.routings[0]: ""}
    names = defaultdict(list)
    known = []
    shared_path, _ = _title([branch.name for branch in part.branches])
    repeats_one_block = part.repeats_one_block()
    for outer in part.branches:
        # The copies of one block are described together, by the names inside it.
        prefix = f"{outer.name}." if repeats_one_block else f"{shared_path}."
        known += [branch.name.removeprefix(prefix) for branch in walk([outer])]
        for branch in largest_alike([outer], 0):
            names[branch.routing].append(branch.name.removeprefix(prefix))
    patterns = Patterns(dict.fromkeys(known))
    ordered = sorted(part.routings, key=lambda routing: not routing.gets_gradient)
    sections = {}
    for routing in ordered:
        names_of = covered(names[routing], patterns)
        shown = list(names_of)
        if len(shown) > _MOST_NAMES // 2:
            shown = [pattern for pattern, _ in by_ending(names_of, known)]
        sections[routing] = some(shown, _MOST_NAMES)
    return sections


def _lines(routing: Routing, diagram: Diagram, unlinked: set[str]) -> list[list[str]]:
    """Write a line for each loss. If there are too many, the losses with the same outcome share one."""
    names_optimizer = len(routing.optimizers) > 1 or not unlinked.isdisjoint(routing.optimizers)
    groups = defaultdict(list)
    for column, entry in enumerate(routing.cells[: len(diagram.columns)]):
        if entry.outcomes:
            groups[entry.state, entry.words(names_optimizer)].append(column)
    if not groups:
        return [_whole_row(text("not reached", colour=FAINT))]
    all_fit = sum(map(len, groups.values())) <= _MOST_LINES
    lines = {}  # by their first column
    for (state, words), columns in groups.items():
        colour = INK if state in REACHING_STATES else FAINT
        mark = cell(text(MARKS.get(state, ""), colour=colour), align="right")
        outcome = mark + cell(text(words, colour=colour, bold=state == "applied", columns=30))
        is_bundled = len(columns) >= _BUNDLED_CUTS and state == "cut"
        if len(columns) == 1 or (all_fit and not is_bundled):
            for column in columns:
                name = text(diagram.columns[column].name, colour=colour, columns=26)
                lines[column] = [badge(column), cell(name), outcome]
        else:
            losses = f"losses {numbers(columns)}"
            if len(columns) == len(routing.cells):
                losses = f"all {len(columns)} losses"
            lines[columns[0]] = [cell(text(losses, colour=colour), span=2), outcome]
    rows = [lines[column] for column in sorted(lines)]
    if len(rows) > _MOST_LINES:
        rows[_MOST_LINES - 1 :] = [_whole_row(text("and more; see the table", colour=FAINT, size=10))]
    return rows
