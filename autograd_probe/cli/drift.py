"""Compares the ranks' weights, by the digests in their reports."""

from collections.abc import Callable
from typing import NamedTuple

from autograd_probe.render.strings import some
from autograd_probe.report_data import Digest, Report
from autograd_probe.words import counted

Files = list[str]


class Drift(NamedTuple):
    sentences: list[str]  # for each group of ranks whose weights are not those of the largest
    scope: str  # what was compared; empty if nothing could be


def compare_weights(reports: dict[str, Report], named: Callable[[Files], str]) -> Drift:
    """Compare the weights that all ranks have under one name and shape, as of the latest digest that all have."""
    by_iteration = {file: {each.iteration: each for each in report.digests} for file, report in reports.items()}
    iterations = sorted(set.intersection(*map(set, by_iteration.values())))
    models = {
        frozenset((each.name, *each.shape) for each in report.parameters if each.module) for report in reports.values()
    }
    if not iterations:
        return Drift([], "")
    first = {file: digests[iterations[0]] for file, digests in by_iteration.items()}
    latest = {file: digests[iterations[-1]] for file, digests in by_iteration.items()}
    names = _common_names(reports, latest)
    if not names:
        return Drift([], "")

    groups: dict[tuple[int, ...], Files] = {}
    for file, digest in latest.items():
        groups.setdefault(tuple(digest.checksums[name] for name in names), []).append(file)
    usual, *odd_groups = sorted(groups.values(), key=len, reverse=True)
    sentences = []
    for group in odd_groups:
        ours, theirs = group[0], usual[0]
        unequal = _unequal(latest[ours], latest[theirs], names)
        subject = f"the weights of {named(group)}"
        if set(unequal).isdisjoint(_unequal(first[ours], first[theirs], names)):
            sentences.append(
                f"{subject} have drifted from those of {named(usual)} between iterations {iterations[0]:,} and "
                f"{iterations[-1]:,}: {some(unequal, 3)}{_gap(latest[ours], latest[theirs], unequal)}"
            )
        elif len(models) == 1:  # otherwise the ranks hold different parts, whose names happen to be alike
            sentences.append(
                f"{subject} were unlike those of {named(usual)} already in iteration {iterations[0]:,}: "
                f"{some(unequal, 3)}; that is a fault unless each rank is meant to hold its own part of the model"
            )
        else:
            return Drift(sentences, "")
    return Drift(
        sentences, f"{counted(len(names), 'trainable parameter')} at the start of iteration {iterations[-1]:,}"
    )


def _common_names(reports: dict[str, Report], digests: dict[str, Digest]) -> list[str]:
    shapes = [{each.name: each.shape for each in report.parameters} for report in reports.values()]
    one, *others = digests.values()
    names = [name for name in one.checksums if all(name in other.checksums for other in others)]
    return [name for name in names if all(each.get(name) == shapes[0].get(name) for each in shapes)]


def _unequal(one: Digest, other: Digest, names: list[str]) -> list[str]:
    return [name for name in names if one.checksums.get(name) != other.checksums.get(name)]


def _gap(one: Digest, other: Digest, names: list[str]) -> str:
    pairs = [(one.norms[name], other.norms[name]) for name in names if name in one.norms and name in other.norms]
    gaps = [abs(ours - theirs) / max(ours, theirs) for ours, theirs in pairs if max(ours, theirs) > 0]
    if not any(gaps):
        return ""
    return f" (their norms are up to {100 * max(gaps):.2g}% apart)"
