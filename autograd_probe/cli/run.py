"""`autograd-probe run` runs a program under the probe."""

import argparse
import atexit
import os
import sys
import threading
from typing import Any

from autograd_probe import options as probe_options
from autograd_probe import unrecorded
from autograd_probe.cli.arguments import PROGRAM, expectations, refuse
from autograd_probe.cli.import_watch import ImportWatch
from autograd_probe.cli.next_command import opening_command
from autograd_probe.cli.target import Target, hide_runner_from_traceback
from autograd_probe.context import probe
from autograd_probe.output import STANDARD_ERROR, Log, Output, launched_rank
from autograd_probe.render.table import check_depth
from autograd_probe.report import Report
from autograd_probe.words import counted


def run(options: argparse.Namespace) -> int:
    try:
        target = Target(options.target, options.is_module)
        job = Job(options)
    except (OSError, ValueError, RuntimeError) as error:
        refuse(error)
    job.start()
    try:
        try:
            target.run()
            vars(threading)["_shutdown"]()  # the interpreter's wait for threads, which may still be training
        finally:
            job.stop(sys.exception())
    except SystemExit as leaving:
        if leaving.code not in (None, 0):
            raise
    except BaseException as error:
        hide_runner_from_traceback(error)
        raise
    return job.status()


class Job:
    """A job holds the probe around one program.

    The probe opens when the program imports torch. Importing torch any earlier would defeat a script that first sets
    OMP_NUM_THREADS or changes `sys.path`.
    """

    def __init__(self, options: argparse.Namespace) -> None:
        self._folder, self._process = os.getcwd(), os.getpid()
        self._given, self._is_strict, self._is_quiet = options.output, options.strict, options.quiet
        self._loss, self._depth = options.loss, options.depth
        check_depth(options.depth)
        self._watch = ImportWatch("torch", self._open)
        self._probe: probe | None = None
        self._report = Report()
        self._why_empty = unrecorded.Explanation(None)
        self._reasons: list[str] = []  # why nothing was recorded, if so
        self._options: dict[str, Any] = {
            "save": [os.path.join(self._folder, path) for path in probe_options.paths(options.output)],
            "expect": expectations(options),
            "ignore": probe_options.ignored(options.ignore),
            "measure": options.measure,
            "deep": options.deep,
            "steps": options.steps,
        }
        self._output = Output(STANDARD_ERROR, options.output)  # until the probe has its own
        self._output.rank = launched_rank()
        self._output.check()
        self._options["log"] = None if options.quiet else _log(options.log_file)

    def start(self) -> None:
        atexit.register(self._sign_off)  # the first to be registered runs last, after any traceback
        unrecorded.EXIT_NOTICE.cancel()
        self._watch.start()

    def _is_forked(self) -> bool:
        return os.getpid() != self._process

    def _open(self) -> None:
        if not self._is_forked():
            opened = probe(**self._options)
            self._why_empty = unrecorded.Explanation(self._options["steps"])
            self._output = opened._recording.output
            self._output.folder = self._folder  # the program may have left it before it imported torch
            self._output.loss, self._output.depth = self._loss, self._depth
            self._probe = opened.__enter__()

    def stop(self, error: BaseException | None) -> None:
        """Close the probe. `error` is the exception that ended the program, if one did."""
        self._watch.stop()
        if self._is_forked():
            return
        if self._probe is None:
            self._reasons = ["the program ended without importing torch", *self._why_empty.reasons()]
            self._report = Report(limits=self._reasons)
            self._output.save(self._report)  # an earlier run's report must not pass for this one's
        else:
            self._probe.__exit__(None, error, None)
            self._report = self._probe.report
            self._reasons = self._why_empty.reasons()

    def status(self) -> int:
        """Return the exit status for a program that succeeded."""
        codes = [finding.code for finding in self._report.findings if finding.severity == "warning"]
        if not (self._is_strict and codes):
            return 0
        self._say(f"--strict fails the run on {counted(len(codes), 'warning')}: {', '.join(dict.fromkeys(codes))}")
        return 1

    def _sign_off(self) -> None:
        if self._is_forked():
            return
        # Even under --quiet, a strict run must not pass in silence when nothing was checked.
        if unrecorded.is_empty(self._report) and (self._is_strict or not self._is_quiet):
            self._say(unrecorded.sentence(self._reasons))
        missing = self._output.why_loss_is_missing(self._report)
        if missing and self._report.losses:
            self._say(f"--loss had no effect: {missing}")
        if self._is_quiet:
            return
        saved = [pair for pair in zip(self._given, self._output.paths(), strict=True) if pair[1] in self._output.saved]
        if saved:
            self._say(f"to open the report: {opening_command(saved, self._folder)}")

    def _say(self, text: str) -> None:
        tag = "" if self._output.rank is None else f"[rank {self._output.rank}] "
        if sys.stderr is not None and not sys.stderr.closed:
            sys.stderr.write(f"{tag}{PROGRAM}: {text}\n")


def _log(path: str | None) -> Log:
    if path is None:
        return STANDARD_ERROR  # type: ignore[no-any-return]
    try:
        file = open(path, "a", encoding="utf-8")  # noqa: SIM115 (open for as long as the program runs)
    except OSError as error:
        raise type(error)(f"cannot write {path}: {error.strerror}") from None
    atexit.register(file.close)
    return file
