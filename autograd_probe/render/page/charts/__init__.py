"""Charts a run's history as inline SVG. The drawings stretch, so all text is HTML beside them."""

from autograd_probe.render.page.charts.curves import curves
from autograd_probe.render.page.charts.heat_maps import HeatMaps
from autograd_probe.render.page.charts.run import Run
from autograd_probe.render.page.charts.shares import Shares
from autograd_probe.render.page.choices import Choices
from autograd_probe.render.page.findings import severity_class
from autograd_probe.render.page.markup import Markup, tag
from autograd_probe.render.summary import finding_tag
from autograd_probe.render.table import Table
from autograd_probe.report_data import Finding, Report
from autograd_probe.words import counted


def charts_section(report: Report, table: Table, choices: Choices) -> Markup:
    if not report.history.iterations:
        return Markup()
    run = Run(report)
    charts = curves(report, choices, run)
    charts += HeatMaps(report, table, choices, run).parts()
    charts += Shares(report, table, choices, run).parts()
    if not charts:
        return Markup()
    samples = tag("span", counted(len(report.history.iterations), "sampled iteration"), class_="faint")
    return tag(
        "section",
        tag("div", tag("h2", "Over the run"), samples, class_="heading"),
        _marked_findings(report.findings),
        *charts,
        tag("div", id="readout", role="status", hidden="hidden"),
        run.data(),
        id="run",
    )


def _marked_findings(findings: list[Finding]) -> Markup:
    """Say what the marks stand for, in the order of their iterations. Verdicts on the whole run have no mark."""
    links: dict[tuple[float, str], Markup] = {}
    for index, finding in enumerate(findings):
        when, words, look = float("inf"), "during the run", severity_class(finding)
        if finding.iteration is not None:
            when, words, look = finding.iteration, f"iteration {finding.iteration:,}", f"{look} marked"
        link = tag("a", finding_tag(finding), href=f"#finding-{index}")
        links.setdefault((when, finding.code), tag("li", f"{words}: ", link, class_=look))
    if not links:
        return Markup()
    return tag("ul", *(links[key] for key in sorted(links)), class_="marks")
