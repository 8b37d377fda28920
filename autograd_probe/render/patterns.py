"""Names that differ only in their numbers, written as one: `layers.*.attn`, `layers.{0-46,48-95}`."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable

_NUMBER = re.compile(r"([0-9]{1,9})")
_MOST_RUNS = 8

Template = tuple[str, ...]


def template(name: str) -> Template:
    """What is left of a name without its numbers."""
    return tuple(_NUMBER.split(name)[::2])


class Patterns:
    """Writes groups of names. It knows all the names there are, so that `*` never claims one that is left out."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names: dict[Template, list[str]] = defaultdict(list)
        for name in names:
            self._names[template(name)].append(name)
        self._values: dict[Template, list[set[str]]] = {}

    def cover(self, names: list[str]) -> list[tuple[str, list[str]]]:
        """Patterns that match exactly these names, which share a template, each with the names that it matches."""
        if len(names) == 1:
            return [(names[0], names)]
        shape = template(names[0])
        if shape not in self._values:
            self._values[shape] = _values(self._names[shape])
        found, pending = [], [names]
        while pending:
            group = pending.pop()
            values = _values(group)
            if len(group) in (len(self._names[shape]), math.prod(map(len, values))):
                numbers = [*map(_written, values, self._values[shape]), ""]
                found.append(("".join(text + number for text, number in zip(shape, numbers, strict=True)), group))
            else:
                pending += reversed(_divide(group, next(i for i, seen in enumerate(values) if len(seen) > 1)))
        return found


def _values(names: list[str]) -> list[set[str]]:
    return [set(column) for column in zip(*map(_NUMBER.findall, names), strict=True)]


def _divide(names: list[str], position: int) -> list[list[str]]:
    """Split by one number, keeping together the values for which the other numbers are the same."""
    by_value: dict[str, dict[tuple[str, ...], str]] = defaultdict(dict)
    for name in names:
        numbers = _NUMBER.findall(name)
        by_value[numbers[position]][tuple(numbers[position + 1 :])] = name
    alike: dict[frozenset[tuple[str, ...]], list[str]] = defaultdict(list)
    for members in by_value.values():
        alike[frozenset(members)] += members.values()
    return list(alike.values()) if len(alike) > 1 else [list(members.values()) for members in by_value.values()]


def _written(values: set[str], possible: set[str]) -> str:
    if len(values) == 1:
        return next(iter(values))
    if len(values) == len(possible):
        return "*"
    ordered = sorted(values, key=lambda value: (int(value), value))
    runs: list[list[str]] = []
    for value in ordered:
        if runs and int(value) == int(runs[-1][-1]) + 1:
            runs[-1].append(value)
        else:
            runs.append([value])
    strides = {int(later) - int(earlier) for earlier, later in zip(ordered, ordered[1:], strict=False)}
    if len(runs) > 4 and len(strides) == 1:
        return f"{{{ordered[0]},{ordered[1]},…,{ordered[-1]}}}"
    pieces = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ",".join(run) for run in runs]
    if len(runs) > _MOST_RUNS:
        return f"{{{pieces[0]},{pieces[1]},… {len(values)} of {len(possible)}}}"
    return "{" + ",".join(pieces) + "}"
