"""Writes the findings for the page: each one's message, source lines and repair, with its picture beside them."""

from autograd_probe.render.locations import leading, second_line, site_heading, split_source
from autograd_probe.render.page.graph import error_picture
from autograd_probe.render.page.markup import Markup, breakable, joined, lines, tag
from autograd_probe.render.strings import some, split_code
from autograd_probe.render.summary import finding_tag
from autograd_probe.report_data import SEVERITIES, Excerpt, Finding, Site
from autograd_probe.words import counted

_MOST_PARAMETERS = 200
_MOST_PICTURES = 4  # each starts a process


def findings_section(findings: list[Finding]) -> Markup:
    """A warning or note whose code has come before shows only its headline, so that it doesn't bury the table."""
    if not findings:
        return Markup()
    articles = []
    pictures = 0
    codes = set()
    for index, finding in enumerate(findings):
        picture = Markup()
        if finding.path and pictures < _MOST_PICTURES:
            picture = error_picture(finding)
            pictures += 1
        is_open = finding.severity == "error" or finding.code not in codes
        codes.add(finding.code)
        articles.append(
            tag(
                "details",
                tag("summary", tag("h3", tag("code", finding_tag(finding)), " ", _sentence(finding.message))),
                tag("div", _story(finding), picture, class_="sides"),
                class_=f"finding {severity_class(finding)}",
                id=f"finding-{index}",
                open="open" if is_open else "",
            )
        )
    return tag("section", tag("h2", "Findings"), *articles, id="findings")


def severity_class(finding: Finding) -> str:
    return finding.severity if finding.severity in SEVERITIES else "note"


def _story(finding: Finding) -> Markup:
    story = []
    if finding.sites:
        story.append(tag("ol", *map(_site, finding.sites)))
    story += [_advice("note", entry) for entry in finding.notes]
    story += [_advice("help", entry) for entry in finding.help]
    if finding.command:
        story.append(_advice("try", f"to run each repair before you choose one:\n{finding.command}"))
    if len(finding.parameters) > 1:
        names = tag("p", tag("code", breakable(some(finding.parameters, _MOST_PARAMETERS))))
        story.append(tag("details", tag("summary", counted(len(finding.parameters), "parameter")), names))
    return tag("div", *story, class_="story")


def _sentence(sentence: str) -> Markup:
    pieces = []
    for piece, is_code in split_code(sentence):
        text = breakable(piece)
        pieces.append(tag("code", text) if is_code else text)
    return joined(*pieces)


def _site(site: Site) -> Markup:
    content = [tag("div", breakable(site_heading(site)), class_="place"), _source(leading(site))]
    if site.label:
        content.append(tag("div", _sentence(site.label), class_="label"))
    second = second_line(site)
    if second:
        heading, excerpt = second
        content += [tag("div", breakable(heading), class_="place"), _source(excerpt)]
    return tag("li", tag("b", site.role), tag("div", *content))


def _source(excerpt: Excerpt) -> Markup:
    if not excerpt.source.strip():
        return Markup()
    before, marked, after = split_source(excerpt)
    return tag("pre", breakable(before.lstrip()), tag("mark", breakable(marked)), breakable(after))


def _advice(kind: str, entry: str) -> Markup:
    prose, *code = entry.split("\n")
    content = [tag("div", _sentence(prose))]
    if code:
        button = tag("button", "Copy", type="button", class_="copy scripted", aria_live="polite")
        content.append(tag("div", tag("pre", lines(*code)), button, class_="code"))
    return tag("div", tag("b", kind), tag("div", *content), class_=f"advice advice-{kind}")
