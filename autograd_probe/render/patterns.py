"""Writes names that differ only in their numbers as one pattern, such as `layers.*.attn` or `layers.{0-46,48-95}`."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterable

_NUMBER = re.compile(r"([0-9]{1,9})")
_MOST_RUNS = 8

Template = tuple[str, ...]


def template(name: str) -> Template:
    """Return the text between a name's numbers. Names with one template form a family."""
    return tuple(_NUMBER.split(name)[::2])


class Patterns:
    """Writes groups of names. It knows all the names there are, so that `*` never claims one that is left out."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names: dict[Template, list[str]] = defaultdict(list)
        for name in names:
            self._names[template(name)].append(name)
        self._values: dict[Template, list[set[str]]] = {}

    def cover(self, names: list[str]) -> list[tuple[str, list[str]]]:
        """Return patterns that match exactly these names of one family, each with the names that it matches."""
        if len(names) == 1:
            return [(names[0], names)]
        shape = template(names[0])
        found = []
        pending = [names]
        while pending:
            group = pending.pop()
            values = _values(group)
            is_whole_family = len(group) == len(self._names[shape])
            has_every_combination = len(group) == math.prod(map(len, values))
            if is_whole_family or has_every_combination:
                found.append((self._pattern(shape, values), group))
            else:
                first_varying = next(position for position, seen in enumerate(values) if len(seen) > 1)
                pending += reversed(_divide(group, first_varying))
        return found

    def _pattern(self, shape: Template, values: list[set[str]]) -> str:
        if shape not in self._values:
            self._values[shape] = _values(self._names[shape])
        numbers = [*map(_written, values, self._values[shape]), ""]
        return "".join(text + number for text, number in zip(shape, numbers, strict=True))


def family_patterns(names: list[str], patterns: Patterns) -> list[tuple[str, list[str]]]:
    """Write names of one template as patterns, each with its names, unless they are numbered by chance.

    `layers.0` and `layers.1` are a family, while `net1` and `net2` are two things and keep their names.
    """
    is_indexed = any(text.endswith(".") for text in template(names[0])[:-1])
    if len(names) > 2 or is_indexed:
        return patterns.cover(names)
    return [(name, [name]) for name in names]


def covered(names: list[str], patterns: Patterns) -> dict[str, list[str]]:
    """Replace each family among the names by its patterns, each with the names that it matches."""
    families = defaultdict(list)
    for name in dict.fromkeys(names):
        families[template(name)].append(name)
    return dict(entry for family in families.values() for entry in family_patterns(family, patterns))


def _values(names: list[str]) -> list[set[str]]:
    """Return the values that these names have for their first number, for their second, and so on."""
    return [set(column) for column in zip(*map(_NUMBER.findall, names), strict=True)]


def _divide(names: list[str], position: int) -> list[list[str]]:
    """Split the names by one of their numbers. Values for which the later numbers are the same stay together."""
    by_value: dict[str, dict[tuple[str, ...], str]] = defaultdict(dict)
    for name in names:
        numbers = _NUMBER.findall(name)
        later_numbers = tuple(numbers[position + 1 :])
        by_value[numbers[position]][later_numbers] = name
    alike: dict[frozenset[tuple[str, ...]], list[str]] = defaultdict(list)
    for members in by_value.values():
        alike[frozenset(members)] += members.values()
    if len(alike) > 1:
        return list(alike.values())
    return [list(members.values()) for members in by_value.values()]


def _written(values: set[str], possible: set[str]) -> str:
    """Write the values of one number, such as `3`, `*`, `{0-4,7}` or `{0,2,…,22}`."""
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
    strides = {int(later) - int(earlier) for earlier, later in itertools.pairwise(ordered)}
    if len(runs) > 4 and len(strides) == 1:
        return f"{{{ordered[0]},{ordered[1]},…,{ordered[-1]}}}"
    pieces = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ",".join(run) for run in runs]
    if len(runs) > _MOST_RUNS:
        return f"{{{pieces[0]},{pieces[1]},… {len(values)} of {len(possible)}}}"
    return "{" + ",".join(pieces) + "}"
