"""Aligned tables that fit the terminal, however many columns and however long the names."""

import os
from dataclasses import dataclass

from autograd_probe.render.strings import clean, split_name, width
from autograd_probe.render.terminal.style import COLUMNS, Paint

_GAP = 3
_WIDEST_NAME = 44
_WIDEST_HEADING = 22
_WIDEST_CELL = 34


@dataclass
class GridRow:
    name: str
    cells: list[tuple[str, str]]  # text and style


def grid_lines(corner: str, headings: list[str], rows: list[GridRow], paint: Paint) -> list[str]:
    """Columns that don't fit continue in another block, which leaves out the rows that are empty in it."""
    names = [clean(row.name) for row in rows]
    groups = _shared_prefixes(names)
    labels = [f"  {name[len(group) :]}" if group else name for name, group in zip(names, groups, strict=True)]
    name_width = min(_WIDEST_NAME, max(map(width, [corner, *labels])))
    widths = [
        max(
            *map(width, split_name(clean(heading), _WIDEST_HEADING)),
            min(_WIDEST_CELL, max((width(clean(row.cells[index][0])) for row in rows), default=1)),
        )
        for index, heading in enumerate(headings)
    ]
    blocks = _blocks(widths, COLUMNS - name_width)
    lines: list[str] = []
    for block in blocks:
        sizes = [name_width, *(widths[index] for index in block)]
        lines += [""] if lines else []
        lines += _line([(corner, "strong"), *((headings[index], "strong") for index in block)], sizes, paint)
        current = ""
        for row, label, group in zip(rows, labels, groups, strict=True):
            cells = [row.cells[index] for index in block]
            empty_here = all(text == "-" for text, _ in cells)
            if empty_here and len(blocks) > 1 and (block is not blocks[0] or any(t != "-" for t, _ in row.cells)):
                continue
            if group and group != current:
                lines += split_name(group, COLUMNS)
            current = group
            lines += _line([(label, "plain"), *cells], sizes, paint)
    return lines


def _blocks(widths: list[int], room: int) -> list[list[int]]:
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
    pieces = [split_name(clean(text), max(size, 1)) for (text, _), size in zip(cells, sizes, strict=True)]
    lines = []
    for index in range(max(map(len, pieces))):
        texts = [piece[index] if index < len(piece) else "" for piece in pieces]
        padded = (
            paint(text, style) + " " * (size + _GAP - width(text))
            for text, (_, style), size in zip(texts, cells, sizes, strict=True)
        )
        lines.append("".join(padded).rstrip())
    return lines


def _shared_prefixes(names: list[str]) -> list[str]:
    """For each name, the module path that is printed once above it and its neighbours; usually none."""
    long: dict[str, list[list[str]]] = {}
    for name in names:
        if width(name) > _WIDEST_NAME - 8:
            long.setdefault(name.partition(".")[0], []).append(name.split(".")[:-1])
    prefixes = {root: ".".join(os.path.commonprefix(paths)) for root, paths in long.items() if len(paths) > 1}
    found = [prefixes.get(name.partition(".")[0], "") for name in names]
    return [
        prefix if len(prefix) > 8 and name.startswith(prefix + ".") else ""
        for name, prefix in zip(names, found, strict=True)
    ]
