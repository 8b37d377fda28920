"""Sets of leaves, terms or stations as the bits of an int. A large model's are long, so none is made without need."""

from __future__ import annotations

import functools
from collections.abc import Iterable


class Key(int):
    """A mask in a dict's key. Python gives the powers of two only 61 different hashes."""

    __slots__ = ()

    def __hash__(self) -> int:
        return hash((self.bit_length(), int.__hash__(self)))


def indices(mask: int) -> list[int]:
    if mask.bit_count() == 1:
        return [mask.bit_length() - 1]
    digits = bin(mask)[:1:-1]
    found, at = [], digits.find("1")
    while at >= 0:
        found.append(at)
        at = digits.find("1", at + 1)
    return found


def joined(one: int, other: int) -> int:
    return one | other if one and other and one is not other else one or other


def union(masks: Iterable[int]) -> int:
    return functools.reduce(joined, masks, 0)


def without(mask: int, unwanted: int) -> int:
    return mask ^ shared if (shared := mask & unwanted) else mask
