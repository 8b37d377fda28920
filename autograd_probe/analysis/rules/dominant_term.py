"""Notes a term whose gradient drowns those of others on the parameters that they share. It needs measure=True."""

from __future__ import annotations

import collections
import statistics
from collections.abc import Iterator

from autograd_probe import events
from autograd_probe.analysis.rule import Rule
from autograd_probe.analysis.sites import present, site
from autograd_probe.analysis.term_pairs import Pair, pairs_in
from autograd_probe.analysis.wording import listed, names_of, summary
from autograd_probe.report_data import Finding

FACTOR = 100


class DominantTerm(Rule):
    code = "dominant-term"
    rank = 34
    gives_only_notes = True

    def verdicts(self, is_final: bool) -> Iterator[Finding]:
        drowned: dict[object, list[tuple[events.Term, events.Term, float, Pair]]] = collections.defaultdict(list)
        for pair in pairs_in(self.program.history):
            ratio = statistics.median(pair.ratios)
            if min(pair.ratios) > FACTOR:
                drowned[pair.one.name, pair.one.stack].append((pair.one, pair.other, ratio, pair))
            elif max(pair.ratios) < 1 / FACTOR:
                drowned[pair.other.name, pair.other.stack].append((pair.other, pair.one, 1 / ratio, pair))
        for entries in drowned.values():
            large, _, ratio, pair = min(entries, key=lambda entry: entry[2])
            small = [term.name for _, term, _, _ in entries]
            shared = [parameter for *_, each in entries for parameter in each.shared]
            verb = "is" if len(set(small)) == 1 else "are"
            size = "about" if len(entries) == 1 else "at least"
            yield self.finding(
                "note",
                f"on {summary(shared)}, the gradient of {large.name} is {size} {float(f'{ratio:.2g}'):,.0f} times "
                f"that of {listed(small)}, in each of the latest {len(pair.ratios)} sampled steps",
                sites=present(site(large.stack, "loss")),
                parameters=names_of(shared),
                losses=[large.name, *small],
                help=[f"if {listed(small)} {verb} meant to shape that part too, change the weights of the terms"],
            )
