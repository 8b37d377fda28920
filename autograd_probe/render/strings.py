"""Users' text made safe to show, and measured in terminal columns."""

import itertools
import re
import unicodedata
from collections.abc import Iterable

# Controls, line separators, the marks that reorder text, lone surrogates, and what XML forbids.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_LOCATION = re.compile(r"\S:\d+\W*$")
_QUOTED = re.compile(r"(?<![\w`])`([^`]+)`(?![\w`])")


def clean(text: str) -> str:
    """One line that can't move the cursor: control characters are spelled as Python spells them."""
    return _UNSAFE.sub(lambda match: "    " if match[0] == "\t" else ascii(match[0])[1:-1], text)


def width(text: str) -> int:
    return len(text) if text.isascii() else sum(map(_character_width, text))


def _character_width(character: str) -> int:
    if unicodedata.category(character) in ("Mn", "Me", "Cf"):
        return 0
    return 2 if unicodedata.east_asian_width(character) in "WF" else 1


def pad(text: str, columns: int) -> str:
    return text + " " * (columns - width(text))


def head(text: str, columns: int) -> str:
    """The longest start of `text` that fits."""
    for index, character in enumerate(text):
        columns -= _character_width(character)
        if columns < 0:
            return text[:index]
    return text


def tail(text: str, columns: int) -> str:
    return head(text[::-1], columns)[::-1]


def shorten(text: str, columns: int) -> str:
    """Drop the middle, since names differ most at their ends."""
    if width(text) <= columns:
        return text
    start = (columns - 1) // 3
    return head(text, start) + "…" + tail(text, columns - 1 - start)


def split_name(name: str, columns: int) -> list[str]:
    """Break a long name into lines, after a separator where there is one."""
    lines, start = [], 0
    while start < len(name):
        line = head(name[start : start + 4 * columns], columns) or name[start]
        if start + len(line) < len(name):
            joint = max(map(line.rfind, " ._/,")) + 1
            line = line[:joint] if joint > len(line) // 3 else line
        lines.append(line.rstrip())
        start += len(line)
    return lines or [""]


def wrap(text: str, columns: int) -> list[str]:
    """Break prose at spaces. A `file:line` stays whole however long it is, so that it stays clickable."""
    lines = [""]
    for word in text.split(" "):
        if lines[-1] and width(lines[-1]) + 1 + width(word) <= columns:
            lines[-1] += " " + word
        elif word:
            pieces = [word] if _LOCATION.search(word) else split_name(word, columns)
            lines[-1:] = [lines[-1], *pieces] if lines[-1] else pieces
    return lines


def split_code(sentence: str) -> list[str]:
    """Prose and code in turn: findings quote the user's code in backticks."""
    return _QUOTED.split(sentence)


def runs(numbers: Iterable[int]) -> list[list[int]]:
    """Rising numbers, in groups without a gap."""
    return [[n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda at: at[1] - at[0])]


def some(names: list[str], limit: int) -> str:
    if len(names) <= limit:
        return ", ".join(names)
    return f"{', '.join(names[: limit - 1])} and {len(names) - limit + 1:,} more"
