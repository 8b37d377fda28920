"""The entry point of analysis: it hands each event to those who follow it, and collects what they conclude."""

from __future__ import annotations

import re
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from autograd_probe import events
from autograd_probe.analysis.findings import Findings
from autograd_probe.analysis.history import Column
from autograd_probe.analysis.history_table import Rows
from autograd_probe.analysis.library_loops import LibraryLoops
from autograd_probe.analysis.losses import LossRecord
from autograd_probe.analysis.program import Program, Target
from autograd_probe.analysis.rule import NewFlow, Rule
from autograd_probe.analysis.rules import all_rules
from autograd_probe.analysis.tables import build_report, closing_report, current_loss_names
from autograd_probe.report_data import SEVERITIES, Finding, Report

SO_FAR = "so far, "

# For each type of event and number of followers: the name of the handler, and the positions of those that have one.
# All sessions share this, because a program may make a new probe for each step.
_HANDLER_POSITIONS: dict[tuple[type, int], tuple[str, list[int]]] = {}


class Session:
    """A session is the analysis of one probe. `on_finding` is called with each finding as soon as it is certain."""

    def __init__(
        self,
        expect: Mapping[str, Target],
        ignore: Sequence[str],
        steps: range | None,
        on_finding: Callable[[Finding], None],
    ) -> None:
        program = Program(expect, steps, self.receive)
        self.clock = program.clock
        self.losses = program.losses
        self.history = program.history
        self._program = program
        self.fix_command = ""  # it tries the edits of a finding on this program
        self._findings = Findings(ignore, lambda finding: on_finding(self._signed(finding)), program)
        self._rules: dict[type[Rule], Rule] = {}
        for rule_class in all_rules():
            self._rules[rule_class] = rule_class(program, self._findings, self._rules)
        # Each event goes round in this order, so a rule sees it when the records are already up to date.
        records = (program, program.clock, program.gaps, program.losses, program.ledger, program.timeline)
        values = (program.memory, program.zeros, program.history)
        self._followers: list[object] = [self, LibraryLoops(), *records, *values, *self._rules.values()]
        self._handlers: dict[type, list[Callable[[Any], object]]] = {}
        self._known_flows: weakref.WeakSet[events.Flow] = weakref.WeakSet()
        self._latest_backward: events.Backward | None = None  # of the outermost ones

    def receive(self, event: object) -> None:
        """Call each follower's method for the event, which for a `HandUpdate` is `on_hand_update`."""
        handlers = self._handlers.get(type(event))
        if handlers is None:
            handlers = self._handlers[type(event)] = self._find_handlers(type(event))
        for handler in handlers:
            handler(event)

    def _find_handlers(self, event_type: type) -> list[Callable[[Any], object]]:
        key = event_type, len(self._followers)
        if key not in _HANDLER_POSITIONS:
            name = _method_name("on", event_type)
            positions = [index for index, follower in enumerate(self._followers) if hasattr(follower, name)]
            _HANDLER_POSITIONS[key] = name, positions
        name, positions = _HANDLER_POSITIONS[key]
        return [getattr(self._followers[index], name) for index in positions]

    def on_backward(self, event: events.Backward) -> None:
        if event.outer is None:
            self._latest_backward = event
        if event.flow not in self._known_flows:
            self._known_flows.add(event.flow)
            self.receive(NewFlow(event))

    def on_clipped(self, event: events.Clipped) -> None:
        """The record of clips joins the followers at the first clip, so it costs other programs nothing."""
        clips = self._program.clips
        if self._followers[-1] is clips:
            return
        self._followers.append(clips)
        self._handlers.clear()
        if self._latest_backward is not None:
            clips.on_backward(self._latest_backward)
        clips.on_clipped(event)

    def on_observation(self, event: events.Observation) -> None:
        for rule in self._rules.values():
            if rule.code == event.code:
                rule.observe(event)
                return
        raise LookupError(f"no rule has the code {event.code}")

    def explain(self, failure: events.Failure) -> Finding | None:
        """Return the finding for an error that torch raised, or None if the user ignores it."""
        self._program.note_failure(failure)
        name = _method_name("explain", type(failure))
        rule = next(rule for rule in self._rules.values() if hasattr(rule, name))
        finding: Finding = self._signed(getattr(rule, name)(failure))
        self._findings.add_error(finding)
        if self._findings.is_ignored(finding):
            return None
        return finding

    def current_findings(self, is_final: bool, is_whole_run: bool = True) -> list[Finding]:
        """Return the errors, latest first, and then the warnings and notes, with causes before their effects."""
        return self._in_order(self._findings.certain() + self._verdicts(self._rules.values(), is_final, is_whole_run))

    def _in_order(self, findings: list[Finding]) -> list[Finding]:
        ranks = {rule.code: rule.rank for rule in self._rules.values()}
        errors = [finding for finding in reversed(findings) if finding.severity == "error"]
        others = [finding for finding in findings if finding.severity != "error"]
        others.sort(key=lambda finding: (SEVERITIES.index(finding.severity), ranks[finding.code]))
        return list(map(self._signed, errors + others))

    def _signed(self, finding: Finding) -> Finding:
        finding.command = self.fix_command if finding.edits else ""
        return finding

    def _verdicts(self, rules: Iterable[Rule], is_final: bool, is_whole_run: bool) -> list[Finding]:
        if self._findings.probe_has_failed:
            return []
        has_seen_a_run = is_final and is_whole_run and self.clock.iterations > 1
        verdicts = []
        for rule in rules:
            for verdict in self._findings.admitted(rule.code, filter(rule.is_founded, rule.verdicts(is_final))):
                if rule.needs_a_run and not has_seen_a_run:
                    if verdict.severity == "warning" and not is_final:
                        verdict.message = SO_FAR + verdict.message
                    verdict.severity = "note"
                verdicts.append(verdict)
        return verdicts

    def verdicts_so_far(self) -> list[Finding]:
        """Return the notes that would be warnings if the run ended now."""
        rules = [rule for rule in self._rules.values() if not rule.gives_only_notes]
        verdicts = self._verdicts(rules, is_final=False, is_whole_run=True)
        return self._in_order([verdict for verdict in verdicts if verdict.message.startswith(SO_FAR)])

    def table_fingerprint(self) -> object:
        """Return a value that is equal for blocks with the same table, and the same limits under it."""
        program = self._program
        reasons = frozenset((*program.gaps.not_followed.values(), *program.gaps.stepped_elsewhere.values()))
        return self.losses.fingerprint(), program.zeros.fingerprint(), tuple(program.table_limits()), reasons

    def report(self, findings: list[Finding], samples: list[Column], rows_of: Callable[[Report], Rows]) -> Report:
        """`rows_of` gives the rows of a report's flow table, which only the views know."""
        return build_report(self._program, findings, samples, rows_of)

    def loss_names(self) -> dict[LossRecord, str]:
        """Return the name that a report would now give to each loss and term."""
        return current_loss_names(self._program)

    def closing_report(
        self, earlier: Report, findings: list[Finding], names: Mapping[LossRecord, str], rows: Rows
    ) -> Report:
        """Return what the end of a log shows: the losses of an earlier report, and a history of just these rows."""
        return closing_report(self._program, earlier, findings, names, rows)


def _method_name(prefix: str, event_type: type) -> str:
    return prefix + re.sub("([A-Z])", r"_\1", event_type.__name__).lower()
