"""Tells which findings are new, and which are gone."""

import re
from collections.abc import Hashable

from autograd_probe.cli.diff.counterparts import Pairing, code_at, without_line
from autograd_probe.render.locations import brief_location
from autograd_probe.render.summary import finding_tag
from autograd_probe.report_data import Finding, Report

_LINE_NUMBER = re.compile(r"(?:(?<=line )|(?<=\.py:)|(?<=@))\d+")


def alarm_changes(old: Report, new: Report) -> list[str]:
    """Compare the errors and warnings."""
    before, after = ([each for each in report.findings if each.severity != "note"] for report in (old, new))
    return _sentences(Pairing(before, after, _by_lines, _by_message, _by_subject))


def note_changes(old: Report, new: Report) -> list[str]:
    """Compare the notes. These come and go with the seed, and so do the layers that they name."""
    before, after = ([each for each in report.findings if each.severity == "note"] for report in (old, new))
    return _sentences(Pairing(before, after, _by_lines, lambda note: (note.code, _losses(note))))


def _by_lines(finding: Finding) -> Hashable:
    lines = frozenset((site.role, code_at(site)) for site in finding.sites)
    return finding.code, _losses(finding), frozenset(finding.parameters), lines


def _by_message(finding: Finding) -> Hashable:
    return finding.code, _LINE_NUMBER.sub("", finding.message)


def _by_subject(finding: Finding) -> Hashable:
    """A warning about the same things is the same, though its lines were edited. An error is about its lines."""
    if finding.severity == "warning" and (finding.losses or finding.parameters):
        return finding.code, _losses(finding), frozenset(finding.parameters)
    return None


def _losses(finding: Finding) -> frozenset[str]:
    return frozenset(map(without_line, finding.losses))


def _sentences(pairing: Pairing[Finding]) -> list[str]:
    return [*(_sentence("new", each) for each in pairing.added), *(_sentence("gone", each) for each in pairing.gone)]


def _sentence(change: str, finding: Finding) -> str:
    places = ", ".join(dict.fromkeys(f"{site.role} {brief_location(site)}" for site in finding.sites))
    sentence = f"{change}: {finding_tag(finding)}: {finding.message}"
    return f"{sentence} ({places})" if places else sentence
