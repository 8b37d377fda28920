"""The entry point of analysis: it hands each event to those who follow it, and collects what they conclude."""

from __future__ import annotations

import re
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from autograd_probe import events
from autograd_probe.analysis.findings import Findings
from autograd_probe.analysis.history import Column
from autograd_probe.analysis.history_table import Rows
from autograd_probe.analysis.library_loops import LibraryLoops
from autograd_probe.analysis.program import Program, Target
from autograd_probe.analysis.rule import NewFlow, Rule
from autograd_probe.analysis.rules import all_rules
from autograd_probe.analysis.tables import build_report, history_of_rows
from autograd_probe.report_data import SEVERITIES, Finding, History, Report

SO_FAR = "so far, "

# For each type of event: the name of its handler, and the positions of the followers that have one. All sessions share
# this, because a program may make a new probe for each step.
_HANDLER_POSITIONS: dict[type, tuple[str, list[int]]] = {}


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
        values = (program.memory, program.zeros, program.clips, program.history)
        self._followers = (self, LibraryLoops(), *records, *values, *self._rules.values())
        self._handlers: dict[type, list[Callable[[Any], object]]] = {}
        self._known_flows: weakref.WeakSet[events.Flow] = weakref.WeakSet()

    def receive(self, event: object) -> None:
        """Call each follower's method for the event, which for a `HandUpdate` is `on_hand_update`."""
        handlers = self._handlers.get(type(event))
        if handlers is None:
            handlers = self._handlers[type(event)] = self._find_handlers(type(event))
        for handler in handlers:
            handler(event)

    def _find_handlers(self, event_type: type) -> list[Callable[[Any], object]]:
        if event_type not in _HANDLER_POSITIONS:
            name = _method_name("on", event_type)
            positions = [index for index, follower in enumerate(self._followers) if hasattr(follower, name)]
            _HANDLER_POSITIONS[event_type] = name, positions
        name, positions = _HANDLER_POSITIONS[event_type]
        return [getattr(self._followers[index], name) for index in positions]

    def on_backward(self, event: events.Backward) -> None:
        if event.flow not in self._known_flows:
            self._known_flows.add(event.flow)
            self.receive(NewFlow(event))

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
        findings = self._findings.certain()
        if not self._findings.probe_has_failed:
            findings += self._verdicts(is_final, is_whole_run)
        ranks = {rule.code: rule.rank for rule in self._rules.values()}
        errors = [finding for finding in reversed(findings) if finding.severity == "error"]
        others = [finding for finding in findings if finding.severity != "error"]
        others.sort(key=lambda finding: (SEVERITIES.index(finding.severity), ranks[finding.code]))
        return list(map(self._signed, errors + others))

    def _signed(self, finding: Finding) -> Finding:
        finding.command = self.fix_command if finding.edits else ""
        return finding

    def _verdicts(self, is_final: bool, is_whole_run: bool) -> list[Finding]:
        has_seen_a_run = is_final and is_whole_run and self.clock.iterations > 1
        verdicts = []
        for rule in self._rules.values():
            for verdict in self._findings.admitted(rule.code, filter(rule.is_founded, rule.verdicts(is_final))):
                if rule.needs_a_run and not has_seen_a_run:
                    if verdict.severity == "warning" and not is_final:
                        verdict.message = SO_FAR + verdict.message
                    verdict.severity = "note"
                verdicts.append(verdict)
        return verdicts

    def verdicts_so_far(self) -> list[Finding]:
        """Return the notes that would be warnings if the run ended now."""
        return [finding for finding in self.current_findings(is_final=False) if finding.message.startswith(SO_FAR)]

    def table_fingerprint(self) -> object:
        """Return a value that is equal for blocks with the same table, and the same limits under it."""
        program = self._program
        return self.losses.fingerprint(), tuple(program.table_limits()), frozenset(program.gaps.not_followed.values())

    def report(self, findings: list[Finding], samples: list[Column], rows_of: Callable[[Report], Rows]) -> Report:
        """`rows_of` gives the rows of a report's flow table, which only the views know."""
        return build_report(self._program, findings, samples, rows_of)

    def history_of_rows(self, rows: Rows) -> History:
        """Return the history with a series for each of these rows, and none for the layers in them."""
        return history_of_rows(self._program, rows)


def _method_name(prefix: str, event_type: type) -> str:
    return prefix + re.sub("([A-Z])", r"_\1", event_type.__name__).lower()
