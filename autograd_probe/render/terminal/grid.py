"""Writes aligned tables that fit the terminal, however many columns they have and however long the names are."""

import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from autograd_probe.render.strings import clean, split_name, width
from autograd_probe.render.terminal.style import COLUMNS, Paint

_GAP = 3
_WIDEST_NAME = 44  # unless the line has room to spare
_LONG_NAME = 36  # longer ones are written below the path that they share
_SHORT_NAME = 24  # the same, in a table that would not fit otherwise
_WORTH_A_HEADING = 4  # names below one path, where they would fit without it
_WIDEST_HEADING = 22
_WIDEST_CELL = 34


@dataclass
class GridRow:
    name: str
    cells: list[tuple[str, str]]  # text and style

    def is_empty_in(self, columns: Iterable[int]) -> bool:
        return all(self.cells[index][0] == "-" for index in columns)


def grid_lines(corner: str, headings: list[str], rows: list[GridRow], paint: Paint) -> list[str]:
    """Write a table. Columns that don't fit continue in another block, which leaves out the rows that are empty in it.

    `corner` is the heading above the rows' names.
    """
    if not rows:
        return []
    names = [clean(row.name) for row in rows]
    texts = [[row.cells[index][0] for row in rows] for index in range(len(headings))]
    widths = [_column_width(heading, own, _WIDEST_CELL) for heading, own in zip(headings, texts, strict=True)]
    room = COLUMNS - sum(widths) - _GAP * len(widths)  # for the names, if all columns are to fit in one block
    prefixes = _shared_prefixes(names, _LONG_NAME)
    if max(map(width, names)) <= room and sum(map(bool, prefixes)) < _WORTH_A_HEADING:
        prefixes = [""] * len(names)
    elif _SHORT_NAME <= room < max(map(width, _labels(names, prefixes))):
        prefixes = _shared_prefixes(names, _SHORT_NAME)
    labels = _labels(names, prefixes)
    name_width = min(max(_WIDEST_NAME, room), max(map(width, [corner, *labels])))
    spare = max(room - name_width, 0)
    for index, heading in enumerate(headings):  # a cell is broken only where the line has no room for it
        needed = _column_width(heading, texts[index], widths[index] + spare)
        spare -= needed - widths[index]
        widths[index] = needed
    lines: list[str] = []
    for block in _blocks(widths, COLUMNS - name_width):
        is_first_block = not lines
        if not is_first_block:
            lines.append("")
        sizes = [name_width, *(widths[index] for index in block)]
        titles = [corner, *(headings[index] for index in block)]
        lines += _line([(title, "strong") for title in titles], sizes, paint)
        current_prefix = ""
        for row, label, prefix in zip(rows, labels, prefixes, strict=True):
            # A row that is empty in every block still appears once.
            appears_empty = is_first_block and row.is_empty_in(range(len(headings)))
            if row.is_empty_in(block) and not appears_empty:
                continue
            if prefix and prefix != current_prefix:
                lines += split_name(prefix, COLUMNS)
            current_prefix = prefix
            lines += _line([(label, "plain"), *(row.cells[index] for index in block)], sizes, paint)
    return lines


def _column_width(heading: str, texts: list[str], widest: int) -> int:
    heading_width = max(map(width, split_name(clean(heading), _WIDEST_HEADING)))
    text_width = max(width(phrase) for text in texts for phrase in _phrases(text, widest))
    return max(heading_width, min(text_width, widest))


def _phrases(text: str, columns: int) -> list[str]:
    """A cell with several outcomes gives each a line, if they don't fit on one."""
    text = clean(text)
    if width(text) <= columns:
        return [text]
    return re.split("(?<=;) ", text)


def _blocks(widths: list[int], room: int) -> list[list[int]]:
    """Divide the columns' indices into blocks that each fit the room."""
    blocks: list[list[int]] = [[]]
    used = 0
    for index, size in enumerate(widths):
        if blocks[-1] and used + _GAP + size > room:
            blocks.append([])
            used = 0
        blocks[-1].append(index)
        used += _GAP + size
    if len(blocks) > 1 and len(blocks[-1]) == 1 and len(blocks[-2]) > 2:  # a column alone looks like another table
        pair = [blocks[-2][-1], *blocks[-1]]
        if sum(widths[index] + _GAP for index in pair) <= room:
            blocks[-2:] = [blocks[-2][:-1], pair]
    return blocks


def _line(cells: list[tuple[str, str]], sizes: list[int], paint: Paint) -> list[str]:
    """Write one row of the table, which takes several lines if a cell has to be broken."""
    broken = []
    for (text, _), size in zip(cells, sizes, strict=True):
        broken.append([piece for phrase in _phrases(text, size) for piece in split_name(phrase, max(size, 1))])
    lines = []
    for texts in itertools.zip_longest(*broken, fillvalue=""):
        line = ""
        for text, (_, style), size in zip(texts, cells, sizes, strict=True):
            line += paint(text, style) + " " * (size + _GAP - width(text))
        lines.append(line.rstrip())
    return lines


def _labels(names: list[str], prefixes: list[str]) -> list[str]:
    return [f"  {name[len(prefix) :]}" if prefix else name for name, prefix in zip(names, prefixes, strict=True)]


def _shared_prefixes(names: list[str], longest: int) -> list[str]:
    """Return for each name the module path that is printed once above it and its neighbours. Most have none."""
    long_paths = defaultdict(list)  # by outermost module
    for name in names:
        if width(name) > longest:
            steps = name.split(".")
            long_paths[steps[0]].append(steps[:-1])
    shared = {root: ".".join(os.path.commonprefix(paths)) for root, paths in long_paths.items() if len(paths) > 1}

    def prefix_of(name: str) -> str:
        prefix = shared.get(name.partition(".")[0], "")
        if len(prefix) > 8 and name.startswith(prefix + "."):
            return prefix
        return ""

    return [prefix_of(name) for name in names]
