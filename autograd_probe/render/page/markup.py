"""Builds HTML. A plain string is always text: only `Markup` goes in as it is."""

import json
from html import escape

from autograd_probe.render.strings import clean


class Markup(str):
    """HTML that is already safe."""


def tag(element: str, *children: str, **attributes: str) -> Markup:
    """`class_="x"` and `data_loss="1"` become `class="x"` and `data-loss="1"`. Empty attributes are left out."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(clean(value))}"' for key, value in attributes.items() if value
    )
    if element == "input":
        return Markup(f"<input{written}>")
    return Markup(f"<{element}{written}>{joined(*children)}</{element}>")


def joined(*children: str) -> Markup:
    return Markup("".join(c if isinstance(c, Markup) else escape(clean(c), quote=False) for c in children))


def lines(*children: str) -> Markup:
    """For a `pre`."""
    return Markup("\n".join(map(joined, children)))


def breakable(name: str) -> Markup:
    """A dotted name that wraps after its dots."""
    return Markup(joined(name).replace(".", ".<wbr>"))


def data_script(identifier: str, value: object) -> Markup:
    content = json.dumps(value, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    return tag("script", Markup(content), type="application/json", id=identifier)
