"""The terminal's width and colours."""

from collections.abc import Callable

from autograd_probe.render.strings import clean, width, wrap

COLUMNS = 100

Paint = Callable[[str, str], str]

_CODES = {
    "strong": "1",
    "faint": "2",
    "error": "1;31",
    "warning": "1;33",
    "note": "1;36",
    "help": "1;32",
    "applied": "32",
    "cut": "35",
    "cleared": "33",
    "skipped": "33",
    "excluded": "36",
    "frozen": "2",
    "through": "2",
    "": "2",
}


def painter(colour: bool) -> Paint:
    def paint(text: str, style: str) -> str:
        return f"\x1b[{_CODES[style]}m{text}\x1b[0m" if colour and text and style in _CODES else text

    return paint


def hanging(lead: str, text: str, indent: int | None = None) -> list[str]:
    """`text` wrapped after `lead`, with its later lines indented."""
    indent = width(lead) if indent is None else indent
    first, *rest = wrap(clean(text), max(COLUMNS - max(width(lead), indent), 20))
    return [(lead + first).rstrip(), *(" " * indent + line for line in rest)]
