"""Tells which findings are new, and which are gone."""

from collections.abc import Hashable

from autograd_probe.cli.diff.counterparts import Pairing, code_at, without_line
from autograd_probe.render.locations import brief_location
from autograd_probe.render.summary import finding_tag
from autograd_probe.report_data import Finding, Report


def finding_changes(old: Report, new: Report) -> list[str]:
    """Messages hold line numbers and counts, so findings are compared by their subjects and their code."""
    pairing = Pairing(old.findings, new.findings, _exactly, _by_subject)
    return [*(_sentence("new", each) for each in pairing.added), *(_sentence("gone", each) for each in pairing.gone)]


def _exactly(finding: Finding) -> Hashable:
    lines = frozenset((site.role, code_at(site)) for site in finding.sites)
    return finding.code, finding.severity, _losses(finding), frozenset(finding.parameters), lines


def _by_subject(finding: Finding) -> Hashable:
    """A warning about the same things is the same, though its lines were edited. An error is about its lines."""
    if finding.severity == "note":  # the layers that a note names change with the seed
        return finding.code, _losses(finding)
    if finding.severity == "warning" and (finding.losses or finding.parameters):
        return finding.code, _losses(finding), frozenset(finding.parameters)
    return None


def _losses(finding: Finding) -> frozenset[str]:
    return frozenset(map(without_line, finding.losses))


def _sentence(change: str, finding: Finding) -> str:
    places = ", ".join(dict.fromkeys(f"{site.role} {brief_location(site)}" for site in finding.sites))
    sentence = f"{change}: {finding_tag(finding)}: {finding.message}"
    return f"{sentence} ({places})" if places else sentence
