import re
from html import unescape

import pytest
from sample_reports import AWKWARD, named_everywhere

from autograd_probe.render import render
from autograd_probe.render.strings import clean

markdown_it = pytest.importorskip("markdown_it")


def parsed(text):
    parser = markdown_it.MarkdownIt("commonmark").enable(["table", "strikethrough"])
    return parser.render(render(named_everywhere(text), ".md").decode())


def tags(html):
    return [tag for tag in re.findall(r"<(\w+)", html) if tag != "code"]


def test_code_that_a_finding_quotes_is_set_as_code():
    assert "<code>y *= x</code> changed y</h3>" in parsed("`y *= x` changed y")


@pytest.mark.parametrize(
    "text", [*AWKWARD, "```", "`<b>` `a`", "# a", "- a", "1. a", "a\\|b", "~~a~~", "__a__"], ids=ascii
)
def test_names_stay_text(text):
    html = parsed(text)
    assert tags(html) == tags(parsed("two\nlines" if "\n" in text else "plain"))
    first_cell = re.search(r"<td>(.*)</td>", html)[1]
    assert unescape(re.sub("</?code>", "", first_cell)) == clean(text)
