"""Keeps the findings that are certain, and applies `ignore=` and the cap on their number."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from autograd_probe.analysis.program import Program
from autograd_probe.report_data import Finding
from autograd_probe.words import is_named

MOST_FINDINGS = 20  # of one code


class Findings:
    """An entry of `ignore` is a code, or `code:pattern` to ignore the code for some parameters or losses only."""

    def __init__(self, ignore: Sequence[str], on_finding: Callable[[Finding], None], program: Program) -> None:
        self.probe_has_failed = False  # events may be missing, so no warning can be trusted
        self._on_finding = on_finding
        self._program = program
        self._certain: dict[tuple[str, object], Finding] = {}
        self._ignored_codes: set[str] = set()
        self._ignored_patterns: dict[str, list[str]] = {}
        for entry in ignore:
            code, _, pattern = entry.partition(":")
            if pattern:
                self._ignored_patterns.setdefault(code, []).append(pattern)
            else:
                self._ignored_codes.add(code)

    def certain(self) -> list[Finding]:
        return list(self._certain.values())

    def add(self, finding: Finding, key: object) -> None:
        """Keep the finding and announce it. The key tells it from others of its code."""
        if self.is_ignored(finding) or (self.probe_has_failed and finding.severity == "warning"):
            return
        same_code = [(code, other_key) for code, other_key in self._certain if code == finding.code]
        if len(same_code) >= MOST_FINDINGS:
            self._note_too_many(finding.code)
            if finding.severity != "error":
                return
            del self._certain[same_code[0]]  # the newest error may be the one that ends the program
        if finding.iteration is None:  # a rule says it where the evidence can come late
            finding.iteration = self._program.current_iteration()
        self._certain[finding.code, key] = finding
        self._on_finding(finding)

    def add_error(self, finding: Finding) -> None:
        """Keep an error as the latest, in place of any earlier one on the same lines."""
        lines = tuple((site.file, site.line) for site in finding.sites)
        self._certain.pop((finding.code, lines), None)
        self.add(finding, lines)

    def admitted(self, code: str, verdicts: Iterable[Finding]) -> list[Finding]:
        """Return those of a rule's verdicts that are to be shown. They are not kept, since they may yet change."""
        wanted = [verdict for verdict in verdicts if not self.is_ignored(verdict)]
        if len(wanted) > MOST_FINDINGS:
            self._note_too_many(code)
        return wanted[:MOST_FINDINGS]

    def is_ignored(self, finding: Finding) -> bool:
        """Tell whether the user ignores the finding's code, all of its parameters, or all of its losses."""
        if finding.code in self._ignored_codes:
            return True
        for names in (finding.parameters, finding.losses):
            if names and all(self.ignores_name(finding.code, name) for name in names):
                return True
        return False

    def ignores_name(self, code: str, name: str) -> bool:
        return any(is_named(name, pattern) for pattern in self._ignored_patterns.get(code, ()))

    def _note_too_many(self, code: str) -> None:
        self._program.limits[f"only {MOST_FINDINGS} findings of {code} are kept"] = None
