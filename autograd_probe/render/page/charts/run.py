"""Holds what all charts of a run share: its iterations, the findings on them, and the values for the script."""

from collections.abc import Sequence

from autograd_probe.render.page.charts.layers import Values
from autograd_probe.render.page.findings import severity_class
from autograd_probe.render.page.markup import Markup, data_script, packed, tag
from autograd_probe.render.strings import clean
from autograd_probe.render.summary import finding_tag
from autograd_probe.report_data import Finding, Report

_DIGITS = {"curve": 6, "heat": 3, "shares": 3}
_LAST_ITERATION = 10**15  # a damaged report's numbers may not fit a float


class Run:
    """A chart has a column for each sample, and an empty one for a finding in an iteration that wasn't sampled."""

    def __init__(self, report: Report) -> None:
        self._sampled = report.history.iterations
        self.findings: dict[int, list[Finding]] = {}  # by iteration
        for finding in report.findings:
            if finding.iteration is not None:
                self.findings.setdefault(finding.iteration, []).append(finding)
        self.iterations = sorted({*self._sampled, *self.findings})
        count = len(self.iterations)
        times = [max(min(iteration, _LAST_ITERATION), 0) for iteration in self.iterations]
        # Where each column lies, from 0 to 1. A curve needs true time, and a cell needs a width that can be seen.
        self.by_time = [(time - times[0]) / max(times[-1] - times[0], 1) for time in times]
        self.by_sample = [(column + 0.5) / count for column in range(count)]
        self._charts: list[dict[str, object]] = []

    def spread(self, values: Values) -> Values:
        """Turn a value for each sample into a value for each column."""
        by_iteration = dict(zip(self._sampled, values, strict=False))
        return [by_iteration.get(iteration) for iteration in self.iterations]

    def plot(self, kind: str, title: str, shapes: list[Markup], box: str, series: list[tuple[str, Values]]) -> Markup:
        """Write a chart's drawing, which stretches to any size. `kind` is curve, heat or shares."""
        places = self.by_time if kind == "curve" else self.by_sample
        marks = []
        for iteration, place in zip(self.iterations, places, strict=True):
            if iteration in self.findings:
                gravest = self.findings[iteration][0]
                marks.append(tag("i", class_=f"mark {severity_class(gravest)}", style=f"left:{place:.2%}"))
        names = [clean(name) for name, _ in series]
        self._charts.append({"names": names, "values": [packed(values, _DIGITS[kind]) for _, values in series]})
        return tag(
            "div",
            tag("svg", *shapes, viewBox=box, preserveAspectRatio="none", aria_hidden="true"),
            *marks,
            class_=f"plot {kind}",
            data_chart=str(len(self._charts) - 1),
            tabindex="0",
            role="application",
            aria_roledescription="chart",
            aria_label=f"{title}; the arrow keys read its values",
        )

    def ends(self) -> Markup:
        """Write the axis under a curve."""
        first, last = f"{self.iterations[0]:,}", f"{self.iterations[-1]:,}"
        return tag("div", tag("span", first), tag("span", last), class_="axis")

    def ticks(self, most: int) -> Markup:
        """Write the axis under a chart whose columns are equally wide."""
        last = len(self.iterations) - 1
        columns = sorted({round(tick * last / (most - 1)) for tick in range(most)})
        labels = []
        for column in columns:
            labels.append(tag("span", f"{self.iterations[column]:,}", style=f"--at:{self.by_sample[column]:.2%}"))
        return tag("div", *labels, class_="axis ticks")

    def data(self) -> Markup:
        """Write the values of all the charts that were plotted."""
        findings = [list(map(_tag_of, self.findings.get(iteration, []))) for iteration in self.iterations]
        return data_script(
            "samples",
            {
                "iterations": [f"{iteration:,}" for iteration in self.iterations],
                "byTime": [round(place, 5) for place in self.by_time],
                "findings": findings,
                "charts": self._charts,
            },
        )


def _tag_of(finding: Finding) -> tuple[str, str]:
    return severity_class(finding), clean(finding_tag(finding))


def latest(values: Sequence[float | None]) -> float | None:
    return next((value for value in reversed(values) if value is not None), None)
