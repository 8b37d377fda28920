"""Holds the probe around a process that AUTOGRAD_PROBE has reached. No runner stands above its program."""

import argparse
import atexit
import multiprocessing.util
import os
import shlex
import sys
from types import TracebackType

from autograd_probe import unrecorded
from autograd_probe.capture.internals.loaders import before_loader_worker
from autograd_probe.cli.arguments import PROGRAM, parse_switch
from autograd_probe.cli.run import Job
from autograd_probe.render.strings import clean


def start_job(value: str, folder: str) -> bool:
    """Tell whether the probe has started. Whatever is wrong with the value, the program has to go on."""
    try:
        options = parse_switch(["--steps", "auto"] if value.strip() == "1" else shlex.split(value))
        options.output = [os.path.join(folder, path) for path in options.output]
        options.log_file = options.log_file and os.path.join(folder, options.log_file)
        SwitchedJob(options).start()
    except (OSError, ValueError, RuntimeError, ImportError) as error:
        print(clean(f"{PROGRAM}: AUTOGRAD_PROBE is ignored: {error}"), file=sys.stderr)
        return False
    return True


class SwitchedJob(Job):
    """Launchers are probed too. They never train, so they stay silent and save nothing."""

    def __init__(self, options: argparse.Namespace) -> None:
        super().__init__(options)
        self._has_stopped = self._has_failed = False

    def start(self) -> None:
        unrecorded.EXIT_NOTICE.cancel()
        self._open_muted()
        theirs = sys.excepthook

        def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
            if not hasattr(sys, "ps1"):  # an interactive prompt outlives its errors
                self._stop_once(error)  # some errors get their explanation only now
            theirs(kind, error, trace)

        sys.excepthook = hook
        atexit.register(self._end)
        multiprocessing.util.register_after_fork(self, SwitchedJob._adopt_fork)
        before_loader_worker(lambda: self._stop_once(None))  # it would only be slowed

    def _open_muted(self) -> None:
        self._open()
        self._output.is_one_of_many = True
        self._output.is_muted = True

    def _adopt_fork(self) -> None:
        """A forked worker has left its parent's probe, and gets its own."""
        if self._is_forked():  # a spawned worker may come here too
            self._process = os.getpid()
            self._open_muted()
        multiprocessing.util.Finalize(None, self._end, exitpriority=0)  # a fork runs no `atexit` handler

    def _stop_once(self, error: BaseException | None) -> None:
        if not self._has_stopped:
            self._has_stopped = True
            self._has_failed = error is not None
            self.stop(error)

    def _end(self) -> None:
        atexit.unregister(self._end)
        self._stop_once(getattr(sys, "last_value", None))  # the program may have replaced the hook
        if self._output.is_muted or self._is_forked():
            return
        status = 0 if self._has_failed else self.status()
        self._sign_off()
        if status:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(status)  # an exit handler has no other way to change it
