"""Builds HTML. A plain string is always text: only `Markup` goes in as it is."""

import json
import re
from collections.abc import Iterable
from html import escape

from autograd_probe.render.measures import number
from autograd_probe.render.strings import clean

# After a slash, a bracket or a comma, and after a dot that is neither a number's nor that of `.py`
_SEPARATOR = re.compile(r"(?<=[/\\(\[,])(?![)\]])|(?<=\.)(?!py\b)(?=[^\d.])|(?<=\D\.)(?=\d)")
_LONG_RUN = re.compile(r"\S{20,}")  # a shorter one fits on any line
_LONG_WORD = re.compile(r"\w{16,}")
_NEXT_WORD = re.compile(r"(?<=_)|(?<=[a-z])(?=[A-Z])")
_BREAK = "\0"  # no clean text holds it


class Markup(str):
    """A string of this type is HTML that is already safe."""


def tag(element: str, *children: str, **attributes: str) -> Markup:
    """Write an element. `class_` and `data_loss` become `class` and `data-loss`, and empty attributes are left out."""
    opening = element
    for key, value in attributes.items():
        if value:
            name = key.rstrip("_").replace("_", "-")
            opening += f' {name}="{escape(clean(value))}"'
    if element == "input":
        return Markup(f"<{opening}>")
    return Markup(f"<{opening}>{joined(*children)}</{element}>")


def joined(*children: str) -> Markup:
    return Markup("".join(map(_escaped, children)))


def _escaped(child: str) -> str:
    if isinstance(child, Markup):
        return child
    return escape(clean(child), quote=False)


def lines(*children: str) -> Markup:
    """Join lines for a `pre` element."""
    return Markup("\n".join(map(breakable, children)))


def breakable(text: str) -> Markup:
    """Let names, paths and code wrap after their separators, so that they need not wrap inside a word."""
    return _with_break_tags(_LONG_RUN.sub(_with_breaks, clean(text)))


def narrow_name(name: str) -> Markup:
    """Let a name wrap between its words too, for a place in which even a short one may not fit."""
    text = _SEPARATOR.sub(_BREAK, clean(name))
    return _with_break_tags(_NEXT_WORD.sub(_BREAK, text))


def _with_break_tags(text: str) -> Markup:
    return Markup(escape(text, quote=False).replace(_BREAK, "<wbr>"))


def _with_breaks(run: re.Match[str]) -> str:
    text = _SEPARATOR.sub(_BREAK, run[0])
    return _LONG_WORD.sub(lambda word: word[0].replace("_", "_" + _BREAK), text)


def scrolling(content: Markup, label: str) -> Markup:
    """Wrap what may be wider than the page, so that it scrolls on its own, by keyboard too."""
    return tag("div", content, class_="scroll", tabindex="0", role="group", aria_label=label)


def listing(headings: tuple[str, ...], rows: list[Markup], label: str) -> Markup:
    head = tag("tr", *(tag("th", heading, scope="col") for heading in headings))
    return scrolling(tag("table", tag("thead", head), tag("tbody", *rows), class_="listing"), label)


def data_script(identifier: str, value: object) -> Markup:
    content = json.dumps(value, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    return tag("script", Markup(content), type="application/json", id=identifier)


def packed(values: Iterable[float | None], digits: int = 3) -> str:
    """Write numbers for the script. JSON has no NaN, and would spend four letters on a gap."""
    return ",".join("" if value is None else number(value, digits) for value in values)
