"""The recording of a trial run, which decides when the run has shown enough."""

from __future__ import annotations

import sys
from collections.abc import Callable

from autograd_probe import events
from autograd_probe.cli.fix.outcome import AFTERMATH, Program
from autograd_probe.output import Output
from autograd_probe.recording import Recording
from autograd_probe.render.table import rows_by_name
from autograd_probe.report_data import Finding, Report
from autograd_probe.window import Window

LONG_WAIT = 1000  # iterations after which a claim that something never happens is enough to end a run
MOST_BACKWARDS = 1000  # in one iteration; a loop that never steps has to end too


class StoppingRecording(Recording):
    """Calls `on_progress` after each backward and step, and `on_horizon` when the run is to end.

    Without a horizon, the first finding sets one.
    """

    def __init__(
        self, program: Program, horizon: int | None, on_progress: Callable[[int], None], on_horizon: Callable[[], None]
    ) -> None:
        options = program.options
        super().__init__(Output(None, []), options.get("expect", {}), options.get("ignore", []), range(sys.maxsize))
        self.measures = options.get("measure", False)
        self.is_deep = options.get("deep", False)
        self.session.fix_command = ""
        self.horizon: int | None = None
        self.is_provisional = False
        self.explanations: set[str] = set()
        self._on_progress = on_progress
        self._on_horizon = on_horizon
        self._backwards = 0  # since the latest step
        self._next_look = LONG_WAIT
        if horizon is not None:
            self._end_after(horizon)

    def _end_after(self, iterations: int) -> None:
        if self.horizon is None:
            self.horizon = iterations
            assert isinstance(self._window, Window)
            self._window.steps = range(iterations)

    def _found(self, finding: Finding) -> None:
        if finding.severity != "note":
            self._end_after(self.iterations + AFTERMATH)

    def explain(self, failure: events.Failure) -> str:
        explanation = super().explain(failure)
        self.explanations.add(explanation)
        return explanation

    def receive(self, event: object) -> None:
        if isinstance(event, events.Backward):
            self._on_progress(self.iterations)
            self._backwards += 1
            if self._backwards > MOST_BACKWARDS and (self.horizon is not None or self._look_at_verdicts()):
                self._on_horizon()
        super().receive(event)

    def note_step(self, optimizer: events.Optimizer | None, is_done: bool) -> None:
        self._backwards = 0
        self._on_progress(self.iterations)
        if self.horizon is None and is_done and self.iterations >= self._next_look:
            self._next_look *= 2
            if self._look_at_verdicts():
                self._end_after(self.iterations + 1)
        super().note_step(optimizer, is_done)
        if not self.may_record:
            self._on_horizon()

    def _look_at_verdicts(self) -> bool:
        """Tell whether there would be a warning if the program ended here."""
        self._backwards = 0
        self.is_provisional = any(each.severity != "note" for each in self.session.current_findings(is_final=True))
        return self.is_provisional

    def final_report(self) -> Report:
        """Return the report as if the program had ended here. It is plain data, which can be sent."""
        session = self.session
        return session.report(session.current_findings(is_final=True), session.history.columns, rows_by_name)
