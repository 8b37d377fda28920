"""Reads the two reports, and prints their differences under a heading for each kind."""

import argparse
import sys

from autograd_probe import files
from autograd_probe.cli.arguments import refuse
from autograd_probe.cli.diff.counterparts import Renaming
from autograd_probe.cli.diff.findings import alarm_changes, note_changes
from autograd_probe.cli.diff.flow import cell_changes, loss_changes
from autograd_probe.cli.diff.norms import Norms
from autograd_probe.cli.diff.ownership import optimizer_changes, parameter_changes
from autograd_probe.cli.show import print_text
from autograd_probe.render.summary import extent, has_gaps, length_of
from autograd_probe.render.terminal.style import hanging, painter
from autograd_probe.render.text import wants_colour
from autograd_probe.report_data import Report
from autograd_probe.words import counted


def diff(options: argparse.Namespace) -> int:
    try:
        old, new = files.read(options.before), files.read(options.after)
    except (OSError, ValueError) as error:
        refuse(error)
    renaming = Renaming(old, new)
    old = renaming.applied_to(old)
    norms = Norms(old, new)
    sections = {
        "findings": alarm_changes(old, new),
        "losses": loss_changes(old, new),
        "parameters": parameter_changes(old, new),
        "optimizers": optimizer_changes(old, new),
        "cells": cell_changes(old, new),
        "norms": norms.changes(),
    }
    count = sum(map(len, sections.values()))
    sections["not counted"] = [*note_changes(old, new), *renaming.sentences(), *_version_changes(old, new)]

    paint = painter(wants_colour(sys.stdout))
    lines = hanging("", f"{_described(options.before, old)} -> {_described(options.after, new)}", indent=2)
    for heading, sentences in sections.items():
        if sentences:
            lines += ["", paint(heading, "strong")]
            lines += [line for sentence in sentences for line in hanging("  ", sentence, indent=6)]
    summary = [_verdict(count, old, new), norms.scope()]
    if count:
        summary += [*_cut_short(options.before, old, new), *_cut_short(options.after, new, old)]
    lines += ["", *hanging("", " ".join(summary))]
    print_text("\n".join(lines))
    return int(count > 0)


def _described(path: str, report: Report) -> str:
    return f"{path} ({extent(report)})"


def _cut_short(path: str, report: Report, other: Report) -> list[str]:
    """Warn if this run may lack something only because it ended first."""
    if any(finding.severity == "error" for finding in report.findings) and length_of(report) < length_of(other):
        return [f"{path} had an error, so what it lacks may just not have run yet."]
    for entry in other.timeline:
        trains = any(moment.kind in ("backward", "step") for moment in entry.moments)
        if trains and length_of(report) <= entry.first < length_of(other):
            return [f"{path} had ended by iteration {entry.first:,}, in which the other run's step changes."]
    return []


def _version_changes(old: Report, new: Report) -> list[str]:
    changed = [name for name, version in old.versions.items() if new.versions.get(name, version) != version]
    return [f"{name}: {old.versions[name]} -> {new.versions[name]}" for name in changed]


def _verdict(count: int, old: Report, new: Report) -> str:
    if count:
        return f"{counted(count, 'difference')}."
    if not old.losses and not old.findings:
        return "Neither run recorded a backward(), so there is no flow to compare."
    if has_gaps(old) or has_gaps(new):
        return "No differences, as far as the probe could follow."
    return "No differences."
