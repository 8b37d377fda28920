"""Makes the user's text safe to show, and measures and breaks it in terminal columns."""

import functools
import re
import unicodedata
from collections.abc import Iterable

# Controls, line separators, the marks that reorder text, lone surrogates, and what XML forbids.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_LOCATION = re.compile(r"\S:\d+\W*$")
_QUOTED = re.compile(r"(?<![\w`])`([^`]+)`(?![\w`])")


def clean(text: str) -> str:
    """Return one line that can't move the cursor. Control characters are spelled as Python spells them."""
    return _UNSAFE.sub(_spelled, text)


def _spelled(character: re.Match[str]) -> str:
    if character[0] == "\t":
        return "    "
    return ascii(character[0])[1:-1]


def width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(map(_character_width, text))


@functools.lru_cache(maxsize=1024)
def _character_width(character: str) -> int:
    if unicodedata.category(character) in ("Mn", "Me", "Cf"):  # combining marks and invisible formatting
        return 0
    if unicodedata.east_asian_width(character) in ("W", "F"):
        return 2
    return 1


def pad(text: str, columns: int) -> str:
    return text + " " * (columns - width(text))


def head(text: str, columns: int) -> str:
    """Return the longest start of `text` that fits."""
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


def shorten_path(path: str, columns: int) -> str:
    """Drop the first steps of a dotted name, and keep the others whole."""
    if width(path) <= columns:
        return path
    _, _, steps = tail(path, columns).partition(".")
    return f"…{steps}" if steps else shorten(path, columns)


def split_name(name: str, columns: int) -> list[str]:
    """Break a long name into lines, after a separator where there is one."""
    if width(name) <= columns:
        return [name.rstrip()]
    lines = []
    start = 0
    while start < len(name):
        line = head(name[start : start + 4 * columns], columns) or name[start]
        following = name[start + len(line) : start + len(line) + 1]
        after_separator = max(map(line.rfind, " ._/,")) + 1
        if following == " ":
            line += following
        elif following and after_separator > len(line) // 3:
            line = line[:after_separator]
        lines.append(line.rstrip())
        start += len(line)
    return lines or [""]


def wrap(text: str, columns: int) -> list[str]:
    """Break prose at spaces. A `file:line` stays whole however long it is, so that it stays clickable."""
    lines: list[str] = []
    for word in text.split(" "):
        if lines and width(lines[-1]) + 1 + width(word) <= columns:
            lines[-1] += " " + word
        elif _LOCATION.search(word):
            lines.append(word)
        elif word:
            lines += split_name(word, columns)
    return lines or [""]


def split_code(sentence: str) -> list[tuple[str, bool]]:
    """Split a sentence at its backticks. Each piece comes with whether it is code."""
    return [(piece, index % 2 == 1) for index, piece in enumerate(_QUOTED.split(sentence))]


def runs(numbers: Iterable[int]) -> list[list[int]]:
    """Split rising numbers into groups without a gap."""
    groups: list[list[int]] = []
    for number in numbers:
        if groups and number == groups[-1][-1] + 1:
            groups[-1].append(number)
        else:
            groups.append([number])
    return groups


def some(names: list[str], limit: int) -> str:
    """List the names, or the first few and a count of the rest if there are more than `limit`."""
    if len(names) <= limit:
        return ", ".join(names)
    return f"{', '.join(names[: limit - 1])} and {len(names) - limit + 1:,} more"
