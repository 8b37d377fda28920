"""Warns of a term of the loss that trains nothing, because it was cut off from the parameters that it came from."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import NamedTuple

from autograd_probe import events
from autograd_probe.analysis import cut_repairs, cut_wording
from autograd_probe.analysis.ledger import CONNECTED
from autograd_probe.analysis.losses import MOST_LOSSES, LossRecord
from autograd_probe.analysis.rule import NewFlow, Rule
from autograd_probe.analysis.sites import present, site
from autograd_probe.analysis.wording import names_of, summary
from autograd_probe.report_data import Finding
from autograd_probe.source.lines import Stack

_FRUITLESS = {"cleared", "waiting", "reached", "cut", "frozen", "through"}  # no step was seen to apply it


class _Suspect(NamedTuple):
    """A suspect is a term with a cut on some path. It is innocent if another path reaches anything that is trained."""

    term: events.Term
    cuts: list[events.Cut]
    reached: list[events.Parameter]
    backward: Stack
    watched: bool  # hooks may hand its gradient on


class DeadLoss(Rule):
    code = "dead-loss"
    rank = 4
    rests_on_absence = True

    def setup(self) -> None:
        self.blamed_cuts: set[Stack | None] = set()  # those that a finding has been given for
        self._suspects: dict[tuple[str, Stack | None], _Suspect] = {}
        self._beside: dict[tuple[str, Stack | None], _Suspect] = {}  # they reach only what another loss may be for
        self._trained_by_hand: set[events.Parameter] = set()
        self._stopped_at: dict[Stack | None, set[Stack]] = collections.defaultdict(set)  # the backwards, by the cut

    def on_new_flow(self, event: NewFlow) -> None:
        backward = event.backward
        if not backward.accumulates:
            return
        suspects = _terms_with_cuts(backward)
        line = backward.begun_at or backward.stack
        for share in backward.flow.shares:
            if share.cut and not backward.outer:
                self._stopped_at[share.cut.stack].add(line)
            if share.state not in CONNECTED:
                continue
            for term in share.terms:
                suspect = suspects.get(term)
                if suspect is None and backward.outer:  # a checkpoint's backward carries on the outer one's terms
                    suspect = self._suspects.get((term.name, term.stack))
                if suspect is not None:
                    suspect.reached.extend(share.parameters)
        for term, suspect in suspects.items():
            if not term.offset and not term.zero and len(self._suspects) < MOST_LOSSES:
                self._suspects[term.name, term.stack] = suspect

    def on_hand_update(self, event: events.HandUpdate) -> None:
        self._trained_by_hand.add(event.parameter)

    def on_stepped_elsewhere(self, event: events.SteppedElsewhere) -> None:
        self._trained_by_hand.update(event.parameters)

    def on_read(self, event: events.Read) -> None:
        """The gradient of a detached copy may be carried on by hand, as for a loss that is computed in chunks."""
        self._trained_by_hand.update(parameter for parameter in event.parameters if parameter.is_input)

    def on_overwritten(self, event: events.Overwritten) -> None:
        """A parameter that is computed from trained ones, as a moving average is, counts as trained too."""
        if any(source.owners for source in event.sources):
            self._trained_by_hand.add(event.parameter)

    def on_step(self, event: events.Step) -> None:
        """A term without any history is dead for certain, once an optimizer is known to own what it came from."""
        for key, suspect in list(self._suspects.items()):
            if suspect.term.cuts and not suspect.reached:
                cuts = self._harmful_cuts(suspect)
                if cuts:
                    del self._suspects[key]
                    self.blamed_cuts.update(cut.stack for cut in cuts)
                    self.report_once(cuts[0].stack, self._finding, suspect, cuts)
            elif any(parameter.owners for parameter in suspect.reached):
                del self._suspects[key]
                if suspect.term.parent is not None and len(self._beside) < MOST_LOSSES:
                    self._beside[key] = suspect

    def verdicts(self, is_final: bool) -> Iterator[Finding]:
        for suspect in self._suspects.values():
            if suspect.watched or any(map(self._is_trained, suspect.reached)):
                continue
            cuts = self._harmful_cuts(suspect)
            if cuts and cuts[0].stack not in self.reported:
                self.blamed_cuts.update(cut.stack for cut in cuts)
                yield self._finding(suspect, cuts)
        if self._beside:
            yield from self._of_cleared_terms()

    def _of_cleared_terms(self) -> Iterator[Finding]:
        """As for a generator's `D(fake.detach())`: its sum trains what the cut hides, and all else is cleared."""
        losses = self.program.losses
        states: dict[LossRecord | None, set[str]] = collections.defaultdict(set)
        trained: dict[LossRecord | None, set[events.Parameter]] = collections.defaultdict(set)
        for outcome, parameters in losses.current_outcomes():
            for record in outcome.terms.finest:
                states[record].add(outcome.state)
            for record in outcome.terms.sums if outcome.state == "applied" else ():
                trained[record].update(parameters)
        for suspect in self._beside.values():
            its_states = states[losses.known_record(suspect.term)]
            if suspect.watched or "cleared" not in its_states or not its_states <= _FRUITLESS:
                continue
            assert suspect.term.parent is not None
            by_its_sum = trained[losses.known_record(suspect.term.parent)]
            cuts = [cut for cut in self._harmful_cuts(suspect) if not by_its_sum.isdisjoint(cut.sources)]
            if cuts and by_its_sum.isdisjoint(suspect.reached):
                finding = self._finding(suspect, cuts)
                finding.notes.append(f"its gradient for {summary(suspect.reached)} is cleared before any step")
                yield finding

    def is_shared(self, cuts: list[events.Cut], failed: Stack | None = None) -> bool:
        """Tell whether backwards on several lines end at one of these cuts. `failed` is one that torch has refused."""
        for cut in cuts:
            backwards = self._stopped_at.get(cut.stack, set()) | {failed}
            if cut.stack and len(backwards - {None}) > 1:
                return True
        return False

    def _is_trained(self, parameter: events.Parameter) -> bool:
        return bool(parameter.owners) or parameter in self._trained_by_hand

    def _harmful_cuts(self, suspect: _Suspect) -> list[events.Cut]:
        """Return the cuts to blame among those that hide a parameter which is being trained."""
        harmful = [cut for cut in suspect.cuts if any(map(self._is_trained, cut.sources))]
        if not harmful:
            return []
        return cut_repairs.suspects(sorted(harmful, key=lambda cut: cut.standing))

    def _finding(self, suspect: _Suspect, cuts: list[events.Cut]) -> Finding:
        term = suspect.term
        hidden = dict.fromkeys(parameter for cut in cuts for parameter in cut.sources)
        sources = list(filter(self._is_trained, hidden))
        sources = [parameter for parameter in sources if not parameter.is_input] or sources
        grade, cause = "seen", cut_wording.cause(cuts[0])
        if len(cuts) > 1:
            grade, cause = "probable", cut_wording.both(cuts, suspect.backward)
        message = f"{term.name} trains nothing: {cause} cut it off from {summary(sources)}"
        if len(cuts) > 1:
            message += "; one may be meant"
        return self.finding(
            "note" if term.baseline else "warning",
            message,
            grade=grade,
            sites=present(
                *map(cut_wording.described_site, cuts),
                site(suspect.backward, "backward", f"gets no gradient from {term.name}"),
            ),
            parameters=names_of(sources),
            losses=[term.name],
            help=cut_repairs.repairs(cuts, must_go=not term.baseline, is_shared=self.is_shared(cuts)),
        )


def _terms_with_cuts(backward: events.Backward) -> dict[events.Term, _Suspect]:
    suspects: dict[events.Term, _Suspect] = {}
    for share in backward.flow.shares:
        if share.cut is None:
            continue
        for term in share.terms:
            if term not in suspects:
                suspects[term] = _Suspect(term, [], [], backward.stack, backward.watched)
                suspects[term].cuts.extend(term.cuts)  # these took all of its history; a share has only one for each
            suspects[term].cuts.append(share.cut)
    return suspects
