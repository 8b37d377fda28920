"""Writes the report as one HTML file. It loads nothing, and its script only adds to what is readable without it."""

import base64
import hashlib
from importlib.resources import files

from autograd_probe.render.page.charts import charts_section
from autograd_probe.render.page.choices import Choices, loss_chooser
from autograd_probe.render.page.cosines import cosines_section
from autograd_probe.render.page.findings import findings_section
from autograd_probe.render.page.flow import flow_section
from autograd_probe.render.page.graph import graph_section
from autograd_probe.render.page.markup import Markup, breakable, tag
from autograd_probe.render.page.memory import memory_section
from autograd_probe.render.page.timeline import timeline_section
from autograd_probe.render.summary import other_limits, verdict, versions, what_was_checked
from autograd_probe.render.table import flow_table
from autograd_probe.report_data import Report

_STYLES = ("page.css", "findings.css", "table.css", "graph.css", "charts/charts.css", "memory.css", "timeline.css")
# They are joined into one module. The last starts off the others, which listen for the loss that is picked.
_SCRIPTS = ("page.js", "branches.js", "table.js", "graph.js", "charts/charts.js", "choices.js")


def page_html(report: Report, *, loss: str | None = None, depth: int | None = None) -> str:
    table = flow_table(report, loss, depth)
    choices = Choices(report, table, loss)
    chooser = flow = graph = Markup()
    if report.losses:
        chooser = loss_chooser(choices)
        flow = flow_section(report, table, choices, loss)
        graph = graph_section(report, table, choices, depth)
    charts = charts_section(report, table, choices)
    cosines = cosines_section(report, table, choices)
    memory = memory_section(report)
    timeline = timeline_section(report.timeline)
    links = [
        ("Table", "flow", flow),
        ("Graph", "graph", graph),
        ("Charts", "run", charts),
        ("Cosines", "measures", cosines),
        ("Memory", "memory", memory),
        ("Timeline", "timeline", timeline),
    ]
    body = [
        _header(report, [tag("a", title, href=f"#{target}") for title, target, section in links if section]),
        findings_section(report.findings),
        tag("div", chooser, flow, graph, charts, cosines),  # the chooser stays in view as far as it has an effect
        memory,
        timeline,
        _limits_section(report),
        tag("footer", versions(report)),
    ]
    return _document(f"autograd_probe: {verdict(report)}", body)


def _document(title: str, body: list[Markup]) -> str:
    script, style = _assets(_SCRIPTS), _assets(_STYLES)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    policy = f"default-src 'none'; style-src 'unsafe-inline'; script-src 'sha256-{digest}'; img-src data:"
    return "\n".join(
        [
            '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f'<meta http-equiv="Content-Security-Policy" content="{policy}">',
            '<link rel="icon" href="data:,">',
            tag("title", title),
            f"<style>\n{style}</style>",
            "<main>",
            *filter(None, body),
            "</main>",
            f'<script type="module">{script}</script>\n</html>\n',
        ]
    )


def _assets(names: tuple[str, ...]) -> str:
    return "\n".join(files(__name__).joinpath(name).read_text(encoding="utf-8") for name in names)


def _header(report: Report, links: list[Markup]) -> Markup:
    theme = tag("button", "Light / dark", id="theme", type="button", class_="scripted")
    content = [tag("h1", "autograd_probe"), tag("p", verdict(report)), tag("nav", *links), theme]
    checked = what_was_checked(report)
    if checked:
        content.append(tag("small", checked, class_="faint"))
    return tag("header", *content)


def _limits_section(report: Report) -> Markup:
    limits = [tag("li", breakable(limit)) for limit in other_limits(report)]
    if not limits:
        return Markup()
    return tag("section", tag("h2", "Limits"), tag("ul", *limits))
