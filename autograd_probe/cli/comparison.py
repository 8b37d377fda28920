"""Shows several ranks' reports as one. What they share appears once, and what differs says where."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import NamedTuple

from autograd_probe.cli.drift import Drift, compare_weights
from autograd_probe.output import identity_of
from autograd_probe.render.strings import runs, some
from autograd_probe.render.summary import finding_tag, has_gaps
from autograd_probe.render.terminal.style import hanging, painter
from autograd_probe.render.text import flow_text, report_text
from autograd_probe.report_data import SEVERITIES, Finding, Report
from autograd_probe.words import counted

Files = list[str]


class _Fact(NamedTuple):
    """One thing that a flow table says: that a loss exists, that it reaches a parameter, or what happened there."""

    loss: str
    parameter: str = ""
    state: str = ""
    by: str = ""


class Comparison:
    """Compares reports, which it is given by the names of their files."""

    def __init__(self, reports: dict[str, Report]) -> None:
        ranks = {report.rank for report in reports.values()}
        self._has_ranks = None not in ranks and len(ranks) == len(reports)  # otherwise they go by their files
        self._reports = dict(sorted(reports.items(), key=lambda item: item[1].rank or 0))
        self._in_doubt = _cells_in_doubt(list(reports.values())) if self._has_ranks else set()
        self._flows = self._alike(self._flow)
        self._nan_sentences = self._source_of_nan()
        self._usual = self._reports[self._flows[0][0]]
        self._drift = compare_weights(self._reports, self._named) if self._has_ranks else Drift([], "")

    def merged(self) -> Report:
        """Return a report with every finding and the commonest flow. What that leaves out is among its limits."""
        report = self._combined()
        report.limits += [*self._nan_sentences, *self._drift.sentences]
        if len(self._flows) > 1:
            report.limits += [*self._differences(), f"the flow shown is that of {self._named(self._flows[0])}"]
        return report

    def text(self, *, colour: bool, loss: str | None, depth: int | None) -> str:
        paint = painter(colour)

        def heading(text: str) -> str:
            return "\n".join(paint(line, "strong") for line in hanging("", text, indent=2))

        verdicts = [*self._nan_sentences, *self._drift.sentences, *self._differences()] or self._agreement()
        blocks = ["\n".join(map(heading, verdicts))]
        if len(self._flows) == 1:
            return "\n\n".join([*blocks, report_text(self._combined(), colour=colour, loss=loss, depth=depth)])
        # The odd ones come last, after the report of what is usual, and may lack the loss that was asked for.
        blocks.append(report_text(self._combined(), colour=colour, loss=loss, depth=depth))
        blocks.append(heading(f"That was the flow of {self._named(self._flows[0])}."))
        for group in self._flows[1:]:
            try:
                table = flow_text(self._reports[group[0]], colour=colour, loss=loss, depth=depth)
            except ValueError as error:
                table = str(error)
            blocks += [heading(f"The flow of {self._named(group)}:"), table or "No backward() was recorded."]
        return "\n\n".join(blocks)

    def _agreement(self) -> list[str]:
        """Say that no difference was found, which means agreement only in what was seen."""
        everyone = self._named(list(self._reports))
        if not self._usual.losses and not self._usual.findings:
            return [f"{everyone} recorded nothing to compare"]
        is_partial = self._in_doubt or any(map(has_gaps, self._reports.values()))
        caveat = ", as far as the probe could follow" if is_partial else ""
        if not self._has_ranks:
            return [f"{everyone} agree{caveat}"]
        if not self._drift.scope:
            return [f"{everyone} have the same findings and flow{caveat}; their weights were not compared"]
        return [f"{everyone} agree{caveat}", f"their weights had the same checksums: {self._drift.scope}"]

    def _source_of_nan(self) -> list[str]:
        """Name the ranks that made a NaN, if others have one whose origin they did not see."""
        makers = [file for file, report in self._reports.items() if any(map(_shows_origin, report.findings))]
        others = [file for file, report in self._reports.items() if any(map(_is_nonfinite, report.findings))]
        others = [file for file in others if file not in makers]
        if not (self._has_ranks and makers and others):
            return []
        return [f"NaN or infinity began on {self._named(makers)}, and also got to {self._named(others)}"]

    def _combined(self) -> Report:
        findings = [
            dataclasses.replace(finding, message=self._qualified(finding.message, group))
            for finding, group in self._findings()
        ]
        limits: dict[str, Files] = {}
        for file, report in self._reports.items():
            for limit in dict.fromkeys(report.limits):
                limits.setdefault(limit, []).append(file)
        qualified = [self._qualified(limit, group) for limit, group in limits.items()]
        of_tables = {gap for report in self._reports.values() for gap in report.gaps}
        gaps = [self._qualified(limit, group) for limit, group in limits.items() if limit in of_tables]
        if any(loss.norms for loss in self._usual.losses):
            qualified.append(f"the gradient norms are those of {self._named(self._flows[0][:1])}")
        return dataclasses.replace(self._usual, findings=findings, limits=qualified, gaps=gaps, rank=None, digests=[])

    def _findings(self) -> list[tuple[Finding, Files]]:
        """Put the gravest first, and of those the rarest: one rank's fault is often the cause of the others'."""
        found: dict[Hashable, tuple[Finding, Files]] = {}
        for file, report in self._reports.items():
            distinct = {identity_of(finding): finding for finding in report.findings}
            for identity, finding in distinct.items():
                _, files = found.setdefault(identity, (finding, []))
                files.append(file)
        entries = sorted(found.values(), key=lambda entry: not _shows_origin(entry[0]))
        return sorted(entries, key=lambda entry: (SEVERITIES.index(entry[0].severity), len(entry[1])))

    def _differences(self) -> list[str]:
        """Return a sentence for each group of reports that is unlike the largest."""
        usual, *odd_groups = self._alike(self._behaviour)
        sentences = []
        for group in odd_groups:
            verb = "differs" if len(group) == 1 else "differ"
            contrasts = self._contrasts(self._reports[group[0]], self._reports[usual[0]])
            sentences.append(f"{self._named(group)} {verb} from {self._named(usual)}: {'; '.join(contrasts)}")
        return sentences

    def _flow(self, report: Report) -> frozenset[_Fact]:
        return frozenset(fact for fact in _facts(report) if (fact.loss, fact.parameter) not in self._in_doubt)

    def _unexplained(self, report: Report) -> dict[Hashable, str]:
        """Return the tag of each finding by its identity, but for a NaN whose way over the ranks has been told."""
        findings = report.findings
        if self._nan_sentences:
            findings = [finding for finding in findings if not _is_nonfinite(finding)]
        return {identity_of(finding): finding_tag(finding) for finding in findings}

    def _behaviour(self, report: Report) -> Hashable:
        """Return a key that is equal for reports that agree."""
        return self._flow(report), frozenset(self._unexplained(report)), report.iterations

    def _contrasts(self, odd: Report, usual: Report) -> list[str]:
        """Return a phrase for each way in which the odd report differs from the usual one."""
        phrases = _contrasts_in_findings(self._unexplained(odd), self._unexplained(usual))
        facts = self._flow(odd) ^ self._flow(usual)
        if facts:
            losses = sorted({fact.loss for fact in facts if fact.loss})
            parameters = sorted({fact.parameter for fact in facts if fact.parameter})
            phrase = f"another flow from {some(losses, 3)}"
            if parameters:
                phrase += f" to {some(parameters, 3)}"
            phrases.append(phrase)
        if odd.iterations != usual.iterations:
            phrases.append(f"{counted(odd.iterations, 'iteration')}, not {usual.iterations:,}")
        return phrases

    def _alike(self, key: Callable[[Report], Hashable]) -> list[Files]:
        """Group the reports by `key`. The largest group comes first, and of two as large, the healthier."""
        groups: dict[Hashable, Files] = {}
        for file, report in self._reports.items():
            groups.setdefault(key(report), []).append(file)
        return sorted(groups.values(), key=lambda group: (-len(group), len(self._reports[group[0]].findings)))

    def _qualified(self, text: str, group: Files) -> str:
        if len(group) == len(self._reports):
            return text
        if self._has_ranks:
            return f"only on {self._named(group)}: {text}"
        return f"only in {self._named(group)}: {text}"

    def _named(self, group: Files) -> str:
        """Name a group of reports, such as `ranks 0-2, 5`."""
        if not self._has_ranks:
            return some(group, 4)
        ranks = [self._reports[file].rank or 0 for file in group]
        if len(ranks) == 1:
            return f"rank {ranks[0]}"
        spans = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs(ranks))
        return f"ranks {spans}"


def _is_nonfinite(finding: Finding) -> bool:
    return finding.code in ("nonfinite-loss", "nonfinite-gradient", "nonfinite-update")


def _shows_origin(finding: Finding) -> bool:
    """Whether it tells of a NaN that was made on its own rank. One in the weights may have come from anywhere."""
    if finding.code == "nonfinite-loss":
        return bool(finding.losses) and not finding.parameters
    return finding.code == "nonfinite-gradient" and any(site.role == "origin" for site in finding.sites)


def _contrasts_in_findings(odd: dict[Hashable, str], usual: dict[Hashable, str]) -> list[str]:
    extra = dict.fromkeys(tag for identity, tag in odd.items() if identity not in usual)
    missing = dict.fromkeys(tag for identity, tag in usual.items() if identity not in odd)
    kinds = {
        "has": [tag for tag in extra if tag not in missing],
        "has another": [tag for tag in extra if tag in missing],
        "lacks": [tag for tag in missing if tag not in extra],
    }
    return [f"{verb} {some(tags, 3)}" for verb, tags in kinds.items() if tags]


def _facts(report: Report) -> set[_Fact]:
    """Return what the flow table says. Norms differ with each rank's data, so they are no part of it."""
    facts = set()
    for loss in report.losses:
        facts.add(_Fact(loss.name))
        facts.update(_Fact(loss.name, parameter) for parameter in loss.reaches)
        for fate in loss.fates:
            facts.update(_Fact(loss.name, parameter, fate.state, fate.by) for parameter in fate.parameters)
    return facts


def _cells_in_doubt(reports: list[Report]) -> set[tuple[str, str]]:
    """Return the cells that can't tell ranks apart, as a loss and a parameter.

    Under ZeRO, each rank follows only the gradients of its own shard, into a flat copy that is another on each rank.
    """
    facts = set().union(*map(_facts, reports))
    unknown = {(fact.loss, fact.parameter) for fact in facts if fact.state == "unknown"}
    if not unknown:
        return unknown
    bare = {parameter.name for report in reports for parameter in report.parameters if not parameter.module}
    return unknown | {(fact.loss, fact.parameter) for fact in facts if fact.parameter in bare}
