"""Defines the base class of the rules. Each rule makes the findings of one code, and has one file in `rules/`.

A rule can give a finding in three ways:

1. It explains an error of torch's. For the failure `events.NoHistory`, it has a method `explain_no_history`, which
   returns the finding.
2. It follows events, and calls `report_once` when it is certain. For `events.HandUpdate`, it has a method
   `on_hand_update`. The same goes for `NewFlow` below, and for the ledger's `Applied`, `Dropped` and `Used`.
3. It follows events, and leaves the judgement to `verdicts`. This suits any claim that something never happened.

What a check on values saw comes to `observe`, and the rule goes on from there in the second or the third way.

The `on_` methods run in every training step, so they only take notes. Messages are built when they are needed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar, NamedTuple, TypeVar, cast

from autograd_probe import events
from autograd_probe.analysis.findings import Findings
from autograd_probe.analysis.program import Program
from autograd_probe.analysis.repairs import Advice, offer
from autograd_probe.report_data import Finding

AnyRule = TypeVar("AnyRule", bound="Rule")

_MOST_KEYS = 1000


class NewFlow(NamedTuple):
    """This event precedes the first backward over a graph of a new form, so a rule need read each graph only once."""

    backward: events.Backward


class Rule:
    code: ClassVar[str]
    rank: ClassVar[int] = 0  # lower ranks are judged and shown first, so that causes come before their effects
    needs_a_run: ClassVar[bool] = True  # its verdicts are notes until a run of several iterations has ended
    gives_only_notes: ClassVar[bool] = False  # so the look for warnings during a run can skip it
    rests_on_absence: ClassVar[bool] = False  # it claims that something did not happen to a finding's parameters

    def __init__(self, program: Program, findings: Findings, rules: Mapping[type[Rule], Rule]) -> None:
        self.program = program
        self.findings = findings
        self.reported: set[object] = set()  # the keys that `report_once` has seen
        self._rules = rules
        self.setup()

    def setup(self) -> None:
        """Make the rule's own state."""

    def observe(self, event: events.Observation) -> None:
        """Take in what the check on values for this code saw."""
        raise NotImplementedError(f"the rule for {self.code} takes no observations")

    def verdicts(self, is_final: bool) -> Iterable[Finding]:
        """Return the findings that later events could still overturn. Every report asks for them afresh."""
        return ()

    def finding(self, severity: str, message: str, help: Iterable[Advice] = (), **details: Any) -> Finding:
        """Make a finding of this rule's code. The details are further fields of `Finding`."""
        finding = Finding(self.code, severity, message, **details)
        offer(finding, help)
        return finding

    def report_once(self, key: object, build: Callable[..., Finding | None], *arguments: object) -> None:
        """Report `build(*arguments)` now, unless this key has been reported before."""
        if key not in self.reported and len(self.reported) < _MOST_KEYS:
            self.reported.add(key)
            finding = build(*arguments)
            if finding is not None and self.is_founded(finding):
                self.findings.add(finding, key)

    def is_founded(self, finding: Finding) -> bool:
        """Tell whether all was seen that the finding needs. Absence can't be claimed of what was not followed."""
        if not self.rests_on_absence:
            return True
        not_followed = {parameter.name for parameter in self.program.gaps.not_followed}
        return not_followed.isdisjoint(finding.parameters)

    def unignored(self, parameters: Iterable[events.Parameter]) -> list[events.Parameter]:
        """Return the parameters that this rule may judge. `ignore=` can switch it off, and so can a gap."""
        if self.rests_on_absence:
            parameters = [parameter for parameter in parameters if parameter not in self.program.gaps.not_followed]
        return [parameter for parameter in parameters if not self.findings.ignores_name(self.code, parameter.name)]

    def other_rule(self, rule_class: type[AnyRule]) -> AnyRule:
        """Return the session's rule of that class, so that one fault need not be reported by two rules."""
        return cast(AnyRule, self._rules[rule_class])
