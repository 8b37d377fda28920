"""Notes two terms whose gradients keep pulling shared parameters in opposite directions. It needs measure=True."""

from __future__ import annotations

import statistics
from collections.abc import Iterator

from autograd_probe.analysis.rule import Rule
from autograd_probe.analysis.sites import present, site
from autograd_probe.analysis.term_pairs import pairs_in
from autograd_probe.analysis.wording import names_of, summary
from autograd_probe.report_data import Finding

OPPOSED = -0.5  # a cosine
MOST_PAIRS = 3


class OpposedTerms(Rule):
    code = "opposed-terms"
    rank = 35
    gives_only_notes = True

    def verdicts(self, is_final: bool) -> Iterator[Finding]:
        opposed = [pair for pair in pairs_in(self.program.history) if max(pair.cosines) < OPPOSED]
        for pair in sorted(opposed, key=lambda pair: statistics.median(pair.cosines))[:MOST_PAIRS]:
            yield self.finding(
                "note",
                f"{pair.one.name} and {pair.other.name} pull {summary(pair.shared)} against each other: the cosine "
                f"of their gradients is about {statistics.median(pair.cosines):+.2f} "
                f"in the latest {len(pair.cosines)} sampled steps",
                sites=present(site(pair.one.stack, "loss"), site(pair.other.stack, "loss")),
                parameters=names_of(pair.shared),
                losses=[pair.one.name, pair.other.name],
                help=["that is usual for a penalty, or near a minimum; otherwise check their signs, or share less"],
            )
