"""Runs small programs from files, as a user would, and reads their reports."""

import contextlib
import io
import runpy
import textwrap
import warnings
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed.nn  # its functions default to the process group that exists when it is first imported

from autograd_probe import Report, probe

PRELUDE = "import copy, torch, torch.nn.functional as F; from torch import nn; torch.manual_seed(0)"


@dataclass
class Outcome:
    report: Report | None
    error: Exception | None
    variables: dict
    printed: str

    @property
    def codes(self):
        return alarms(self.report)

    @property
    def finding(self):
        return self.report.findings[0]


@contextlib.contextmanager
def _fresh_compiler(path):
    """A program that compiles starts as it would in a process of its own, and leaves no setting behind."""
    if "compile(" not in Path(path).read_text(errors="replace"):
        yield
        return
    from torch._dynamo import config, reset, utils

    reset()
    utils.counters.clear()
    with config.patch(compiled_autograd=False, capture_scalar_outputs=False):
        yield


def run_file(path, options):
    """With options=None there is no probe."""
    block = contextlib.nullcontext() if options is None else probe(**{"log": None, **options})
    had_group = torch.distributed.is_initialized()
    printed, error, variables = io.StringIO(), None, {}
    with contextlib.redirect_stdout(printed), warnings.catch_warnings(action="ignore"), _fresh_compiler(path):
        try:
            with block:
                variables = runpy.run_path(str(path), run_name="__main__")
        except Exception as raised:
            error = raised
        finally:
            torch.set_grad_enabled(True)
            if torch.distributed.is_initialized() and not had_group:  # or the next program could not make its own
                torch.distributed.destroy_process_group()
    return Outcome(None if options is None else block.report, error, variables, printed.getvalue())


def run_source(path, source, options):
    """The prelude takes line 1, where a triple-quoted string has its empty line."""
    path.write_text(PRELUDE + textwrap.dedent(source))
    return run_file(path, options)


def alarms(report):
    return [finding.code for finding in report.findings if finding.severity != "note"]


def loss_named(report, name):
    return next(loss for loss in report.losses if loss.name == name)


def cell(report, loss, parameter):
    fates = [fate.state for fate in loss_named(report, loss).fates if parameter in fate.parameters]
    return fates[0] if fates else "-"


def source_at(finding, role):
    return next(site.source.strip() for site in finding.sites if site.role == role)


def edited(source, edit):
    """Applies an edit whose changes are all in this one source."""
    lines = source.splitlines(keepends=True)
    for change in reversed(edit.changes):
        lines[change.line - 1 : change.end_line] = [change.text]
    return "".join(lines)
