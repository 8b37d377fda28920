"""One probe's recording. It is the sink that hands capture's events to the analysis, and it publishes the report."""

from __future__ import annotations

import functools
import os
import platform
import sys

from autograd_probe import events, unrecorded
from autograd_probe.analysis.history import Column
from autograd_probe.analysis.session import Session
from autograd_probe.auto_window import AutoWindow
from autograd_probe.capture import subjects
from autograd_probe.capture.hooks.trampolines import hide_detours
from autograd_probe.capture.recorder import Recorder
from autograd_probe.capture.state.part import without_gc
from autograd_probe.fix_command import fix_command
from autograd_probe.log_tables import LogTables
from autograd_probe.options import Steps
from autograd_probe.output import Output, launched_rank
from autograd_probe.progress import Progress
from autograd_probe.render.table import rows_by_name
from autograd_probe.render.text import finding_text
from autograd_probe.report import Report, public_report, resolve_objects_with
from autograd_probe.report_data import Finding
from autograd_probe.scalars import Scalars, Writer
from autograd_probe.tracebacks import has_failed
from autograd_probe.version import __version__
from autograd_probe.window import Window

LONG_RUN = 100  # iterations after which a probe that is entered for each step gives verdicts about the whole run
RUN_WITH_TRENDS = 10  # iterations in one block, from which the log ends with them
_ALWAYS_HEARD = (events.Fault, events.Limit, events.Introduced, events.Forgotten)


class Recording:
    measures = is_deep = False

    def __init__(self, output: Output, expect: dict[str, list[object]], ignore: list[str], steps: Steps) -> None:
        targets = {
            key: [item if isinstance(item, str) else functools.partial(self._parameters_of, item) for item in items]
            for key, items in expect.items()
        }
        numbers = steps if isinstance(steps, range) else None
        self.session = Session(targets, ignore, numbers, self._found)
        self.session.fix_command = fix_command()
        self.output = output
        self._tables = LogTables(self.session, output)
        self._progress = Progress(self.session, output, self._tables)
        self.may_sleep = steps == "auto"
        self._records_all = steps is None
        self._window: Window | AutoWindow = Window(numbers, self.session.clock)
        if self.may_sleep:
            self._window = AutoWindow(self.session.clock, self.session.verdicts_so_far)
        self._why_empty = unrecorded.Explanation(steps)
        self.cached: Report | None = None
        self._recorder: Recorder | None = None
        self._is_open = self._is_reporting = False
        self._iterations_before = self._total_before = self._logged_until = 0
        self.is_recording = self._window.is_open
        self._process = os.getpid()
        self._scalars: Scalars | None = None

    def write_to(self, writer: Writer) -> None:
        self._scalars = Scalars(writer, self.output.error)
        self.session.history.has_writer = True

    def _write_samples(self, is_final: bool) -> None:
        if self._scalars is None:
            return
        samples = self.session.history.take_changed(is_final)
        if samples and not self._scalars.has_failed:
            self._scalars.send(self.session.report([], samples, rows_by_name).history)
        if is_final:
            self._scalars.flush()

    def recorder(self) -> Recorder:
        if not self._is_open:
            self._recorder = Recorder.current() or self._recorder or Recorder.for_block(sys._getframe(), self)
        assert self._recorder is not None
        return self._recorder

    def name(self, name: str, subject: object) -> None:
        line_of_loss = self.recorder().subjects.give_name(name, subject)
        if line_of_loss is not None:
            self.session.losses.rename(line_of_loss, name)
        self.cached = None

    def start(self) -> None:
        self._update_rank()
        self.output.check()
        self._iterations_before = self.session.clock.iterations
        self._total_before = self.session.clock.total
        recorder = self.recorder()
        self._is_open = True
        self.cached = None
        self._process = os.getpid()
        try:
            recorder.attach(self)
        except BaseException:
            self._is_open = False
            recorder.detach(self)
            raise

    def stop(self, error: BaseException | None) -> list[Finding]:
        recorder = self.recorder()
        try:
            if error is not None:
                recorder.explain_at_exit(error)
            recorder.detach(self, isinstance(error, KeyboardInterrupt))
        except BaseException:  # an interrupt must not leave torch half patched
            recorder.detach(self)
            raise
        finally:
            self._is_open = False
            self.cached = None
        if error is not None:
            hide_detours(error)
        if has_failed(error):
            self.receive(events.Interrupted(type(error).__name__, ends_block=True))
        if os.getpid() != self._process:  # a forked child leaves the block too, and the report is its parent's
            return []
        return self._conclude()

    def _conclude(self) -> list[Finding]:
        try:
            return self._publish()
        except Exception as error:
            self.recorder().context.fault(error, self)
            return []

    def _publish(self) -> list[Finding]:
        self._update_rank()
        self._write_samples(is_final=True)
        iterations = self.session.clock.iterations
        is_whole = iterations - self._iterations_before > 1 or iterations >= LONG_RUN
        findings = self.session.current_findings(is_final=True, is_whole_run=is_whole)
        unrecorded.EXIT_NOTICE.block_ended(self.output, self._why_empty, findings)
        self._progress.log_overturned(findings)
        for finding in findings:
            if finding.severity != "error":  # an error's explanation is in its traceback
                self.output.finding(finding)
        if self.output.log is not None and (not self.output.rank or any(f.severity != "note" for f in findings)):
            self._end_log(findings)
        if self.output.patterns:
            self.output.save(self.report())
        return findings

    def _end_log(self, findings: list[Finding]) -> None:
        fingerprint = self.session.table_fingerprint()
        self._tables.log_if_new(fingerprint, self.report)
        now, start = self.session.clock.iterations, self._iterations_before
        if self.may_sleep:  # it still watches the iterations that it doesn't record
            now, start = self.session.clock.total, self._total_before
        if now - max(start, self._logged_until) >= RUN_WITH_TRENDS:
            self._logged_until = now
            self._tables.log_trends(fingerprint, self._report_without_history, findings, self._slept_through())

    def _slept_through(self) -> int:
        clock = self.session.clock
        return clock.total - clock.iterations if self.may_sleep else 0

    def settled_report(self) -> Report:
        """Return the report, with what a device has yet to answer."""
        if self._is_open:
            self.recorder().settle()
        return self.report()

    def report(self) -> Report:
        if self.cached is not None:
            return self.cached
        report = self._new_report(self._current_findings(), self.session.history.columns)
        if not self._is_open:
            self.cached = report
        return report

    def _report_without_history(self) -> Report:
        return self._new_report(self._current_findings(), [])

    @without_gc
    def _current_findings(self) -> list[Finding]:
        self._is_reporting = True
        try:
            return self.session.current_findings(is_final=not self._is_open or not self.may_record)
        finally:
            self._is_reporting = False

    @without_gc
    def _new_report(self, findings: list[Finding], samples: list[Column]) -> Report:
        data = self.session.report(findings, samples, rows_by_name)
        report = public_report(data, self.output.folder)
        report.rank = self.output.rank
        report.versions = {
            "autograd_probe": __version__,
            "torch": subjects.torch_version(),
            "python": platform.python_version(),
        }
        report.unrecorded = self._slept_through()
        report.limits += self._window.limits()
        report.limits += self._why_empty.limits(report)
        resolve_objects_with(report, self.recorder().subjects.known_names_in)
        return report

    def _update_rank(self) -> None:
        known = (subjects.process_rank(), self.output.rank, launched_rank())
        self.output.rank = next((rank for rank in known if rank is not None), None)

    def _parameters_of(self, item: object) -> list[events.Parameter]:
        items = item if isinstance(item, list) else [item]
        return self.recorder().subjects.parameters_of(items)

    def _found(self, finding: Finding) -> None:
        self._update_rank()
        self.output.is_muted = False
        if self.output.patterns and not self._is_reporting:
            self.output.save(self.report())
        if finding.severity != "error":
            self.output.finding(finding)

    # The rest is capture's `Sink`.

    @property
    def may_record(self) -> bool:
        return not self._window.is_over

    @property
    def iterations(self) -> int:
        return self.session.clock.total

    def receive(self, event: object) -> None:
        if self.output.rank is None and isinstance(event, (events.Introduced, events.Backward)):
            self._update_rank()  # the process group may begin and end inside the block
        if isinstance(event, events.Form):
            if isinstance(self._window, AutoWindow):
                self._window.note_form(event)
        elif self.is_recording or isinstance(event, _ALWAYS_HEARD) or (self.may_sleep and _comes_asleep(event)):
            if isinstance(event, events.Backward):
                unrecorded.EXIT_NOTICE.cancel()
                self.output.is_muted = False
            self.session.receive(event)

    def note_step(self, optimizer: events.Optimizer | None, is_done: bool) -> None:
        if is_done:
            self.output.retry_after_step(self.report)
            self._write_samples(is_final=False)
        if not self._records_all:
            self._follow_window(optimizer, is_done)
        if is_done and self.may_record and os.getpid() == self._process:
            self._progress.after_step(self.report, self._report_without_history)

    def _follow_window(self, optimizer: events.Optimizer | None, is_done: bool) -> None:
        self._update_rank()
        was_recording = self.is_recording
        if is_done and optimizer is not None and not was_recording:
            self.session.clock.count_step(optimizer)
        self._window.follow_step(optimizer, is_done)
        if was_recording and not self._window.is_open:
            self.recorder().settle()
        self.is_recording = self._window.is_open
        if was_recording and self._window.is_over:
            self._conclude()

    def explain(self, failure: events.Failure) -> str:
        finding = self.session.explain(failure)
        if finding is None:
            return ""
        if not self.is_recording and self.may_sleep:
            finding.grade = "probable" if finding.grade == "seen" else finding.grade
            finding.notes.append("this iteration was not recorded, so the lines of its forward are only probable")
            if finding.grade == "unknown":
                now = self.session.clock.total
                finding.help = [f"to see all of it, run again with steps=range({max(now - 1, 0)}, {now + 1})"]
        elif not self.is_recording:
            finding.notes.append("this iteration was outside steps=, so only what the graph itself shows is known")
        return f"\n{finding_text(finding)}"


def _comes_asleep(event: object) -> bool:
    if isinstance(event, events.NonfiniteGradient):
        return event.unrecorded_iteration is not None
    return isinstance(event, (events.UnrecordedStep, events.UnrecordedNanLoss))
