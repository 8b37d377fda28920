"""Writes the sentences and titles that every view shares."""

from collections import Counter
from collections.abc import Iterable

from autograd_probe.report_data import Finding, Iteration, Loss, Moment, Report
from autograd_probe.words import counted

_GRADE_WORDS = {"probable": " (probable)", "unknown": " (cause unknown)"}


def verdict(report: Report) -> str:
    """Say what was found in how many iterations, or why there is nothing to show."""
    severities = Counter(finding.severity for finding in report.findings)
    found = ", ".join(counted(count, severity) for severity, count in severities.items()) or "No findings"
    if report.iterations > 0:
        found += f" in {extent(report)}"
    if report.rank is not None:
        found += f" on rank {report.rank}"
    if report.losses and not report.findings and has_gaps(report):
        return found + ", as far as the probe could follow."
    if report.losses or severities["error"]:
        return found + "."
    if report.findings:
        return found + ". Nothing was recorded of any gradient: the probe saw no backward()."
    if report.modules or report.updates or any(entry.moments for entry in report.timeline):
        return "Nothing was recorded of any gradient: the probe saw no backward()."
    return "Nothing was recorded: the probe saw no module, backward() or optimizer step."


def length_of(report: Report) -> int:
    """Return how many iterations the probe watched, asleep or not."""
    return report.iterations + report.unrecorded


def extent(report: Report) -> str:
    whole = counted(length_of(report), "iteration")
    return f"{whole}, {report.iterations:,} of them recorded" if report.unrecorded else whole


def what_was_checked(report: Report) -> str:
    """Say what "no findings" rests on. With a warning or an error, that is beside the point."""
    if not report.checked or any(finding.severity != "note" for finding in report.findings):
        return ""
    return f"Checked: {'; '.join(report.checked)}."


def has_gaps(report: Report) -> bool:
    """Tell whether something was out of the probe's sight that might have changed a cell or made a finding."""
    return bool(report.gaps or _reasons(report.losses))


def table_limits(report: Report, shown: Iterable[Loss]) -> list[tuple[str, str]]:
    """Return what limits a table of these losses, to be written under it. Each sentence comes with its lead."""
    return [*(("not followed", reason) for reason in _reasons(shown)), *(("limit", gap) for gap in report.gaps)]


def other_limits(report: Report) -> list[str]:
    """Return the limits that don't stand under the table. Without a table, that is all of them."""
    return [limit for limit in report.limits if not report.losses or limit not in report.gaps]


def _reasons(losses: Iterable[Loss]) -> list[str]:
    return list(dict.fromkeys(fate.reason for loss in losses for fate in loss.fates if fate.state == "unknown"))


def finding_tag(finding: Finding) -> str:
    return f"{finding.severity}[{finding.code}]{_GRADE_WORDS.get(finding.grade, '')}"


def versions(report: Report) -> str:
    return ", ".join(f"{name} {version}" for name, version in report.versions.items())


def iteration_title(iteration: Iteration) -> str:
    title = f"iteration {iteration.first}"
    if iteration.count > 1:
        title += f" and {iteration.count - 1:,} more like it"
    return title


def moment_subject(moment: Moment) -> str:
    if moment.repeats > 1:
        return f"{moment.subject} ×{moment.repeats}"
    return moment.subject
