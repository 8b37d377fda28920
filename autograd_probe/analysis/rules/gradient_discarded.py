"""Warns of a backward whose whole gradient is cleared before any step has applied it."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from dataclasses import dataclass, field

from autograd_probe import events
from autograd_probe.analysis.ledger import BackwardCall, Dropped, Used
from autograd_probe.analysis.repairs import Advice, Repair
from autograd_probe.analysis.rule import Rule
from autograd_probe.analysis.rules.unreached_parameter import UnreachedParameter
from autograd_probe.analysis.sites import present, site, where_beside
from autograd_probe.analysis.wording import listed, names_of, summary
from autograd_probe.report_data import Finding
from autograd_probe.source import step_rewrites
from autograd_probe.source.lines import Stack
from autograd_probe.words import counted

_RECENT = 8  # after so many iterations, what became of a backward is taken as settled


@dataclass
class _History:
    """This is what became of the calls of backward() at one line."""

    used: set[int] = field(default_factory=set)  # the recent iterations in which one was used
    wasted: set[int] = field(default_factory=set)  # the recent iterations in which one was wholly cleared
    wasted_count: int = 0  # of iterations, recent or not
    was_clean: bool = False  # there was a clean iteration among those that are no longer recent
    example: tuple[BackwardCall, events.Cleared] | None = None
    used_call: BackwardCall | None = None  # the latest

    def is_clean_before(self, iteration: int) -> bool:
        """Tell whether an earlier iteration used this line's gradient and wasted none, so the waste is no habit."""
        return self.was_clean or any(each < iteration for each in self.used - self.wasted)

    def forget_before(self, iteration: int) -> None:
        self.was_clean = self.is_clean_before(iteration)
        self.used = {each for each in self.used if each >= iteration}
        self.wasted = {each for each in self.wasted if each >= iteration}


class GradientDiscarded(Rule):
    code = "gradient-discarded"
    rank = 5
    rests_on_absence = True

    def setup(self) -> None:
        self._histories: dict[Stack, _History] = collections.defaultdict(_History)

    def _history(self, call: BackwardCall) -> _History:
        history = self._histories[call.stack]
        if len(history.used) + len(history.wasted) > 4 * _RECENT:  # forget in batches, and not in every step
            history.forget_before(call.iteration - _RECENT)
        return history

    def on_used(self, event: Used) -> None:
        if event.call.accumulates:
            history = self._history(event.call)
            history.used.add(event.call.iteration)
            history.used_call = event.call

    def on_dropped(self, event: Dropped) -> None:
        for call in {deposit.call for deposit in event.deposits}:
            if not call.used and not call.pending and event.clearing:
                history = self._history(call)
                if call.iteration not in history.wasted:
                    history.wasted.add(call.iteration)
                    history.wasted_count += 1
                history.example = call, event.clearing

    def verdicts(self, is_final: bool) -> Iterator[Finding]:
        current = self.program.clock.iterations  # it has not ended, so it is no evidence either way
        for history in self._histories.values():
            if history.example is None or history.is_clean_before(current):
                continue
            call, clearing = history.example
            count = history.wasted_count - sum(iteration >= current for iteration in history.wasted)
            if not self.program.gaps.stepped_elsewhere.keys().isdisjoint(call.cleared):
                continue
            if count > 0 and not self._follows_from_other_fault(call):
                yield self._finding(call, clearing, count, history.used_call)

    def _follows_from_other_fault(self, call: BackwardCall) -> bool:
        """A loss that is cut off from all that it should train leaves only gradient that is meant to be cleared."""
        unreached = set(self.other_rule(UnreachedParameter).unreached())
        if unreached and not any(parameter.owners for parameter in call.cleared):  # the optimizer has another model
            return True
        return any(share.cut and not unreached.isdisjoint(share.parameters) for share in call.flow.shares)

    def _finding(self, call: BackwardCall, clearing: events.Cleared, count: int, used: BackwardCall | None) -> Finding:
        assert clearing.stack
        losses = [root.name for root in call.flow.roots]
        repairs: list[Advice] = [_moved_clear(clearing.stack, call, used)]
        article = "the"
        if used:
            article = "a"
            repairs.append("or, if each backward() is meant to have its own step, step() after each")
        severity, when = "note", counted(count, "iteration")
        if count > 1:
            severity, when = "warning", f"each of {when}"
        return self.finding(
            severity,
            f"{article} gradient of {listed(losses)} was cleared before any step applied it, in {when}",
            sites=present(
                site(call.stack, "backward", f"put gradient on {summary(call.cleared)}"),
                site(clearing.stack, "cleared", "threw all of it away"),
            ),
            parameters=names_of(call.cleared),
            losses=losses,
            help=repairs,
        )


def _moved_clear(clear: Stack, wasted: BackwardCall, used: BackwardCall | None) -> Repair:
    """If the same line's gradient is used at other times, the line is in a loop, and the clear has to leave it."""
    clear_line = where_beside(clear, wasted.stack)
    steps = [step.stack for step in used.applied_by.values()] if used else []
    if steps:
        title = f"to accumulate, clear once for each step, so move {clear_line} after {where_beside(steps[-1], clear)}"
        return Repair(title, *step_rewrites.moved_clear(clear, steps[-1], after=True))
    title = f"clear once for each step, so move {clear_line} before the first backward()"
    moved = step_rewrites.moved_clear(clear, wasted.stack, after=False)
    return Repair(f"{title} ({where_beside(wasted.stack, clear)})", *moved)
