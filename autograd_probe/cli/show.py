"""`autograd-probe show` prints, converts and compares saved reports."""

import argparse
import glob
import os
import sys

from autograd_probe import files
from autograd_probe.cli.arguments import refuse
from autograd_probe.cli.comparison import Comparison
from autograd_probe.render.text import report_text, wants_colour
from autograd_probe.report_data import Report


def show(options: argparse.Namespace) -> int:
    try:
        reports = {path: files.read(path) for path in _expanded(options.files)}
        if options.output:
            _convert(reports, options)
        else:
            print_text(_text(reports, options))
    except (OSError, ValueError, RuntimeError) as error:
        refuse(error)
    is_alarming = any(finding.severity != "note" for report in reports.values() for finding in report.findings)
    return int(options.strict and is_alarming)


def _expanded(names: list[str]) -> list[str]:
    """Expand patterns such as `out-*.json`, which Windows shells leave to the program."""
    paths = []
    for name in names:
        if os.path.exists(name):
            paths.append(name)
        else:
            paths += sorted(glob.glob(name)) or [name]
    return paths


def _text(reports: dict[str, Report], options: argparse.Namespace) -> str:
    view = {"colour": wants_colour(sys.stdout), "loss": options.loss, "depth": options.depth}
    if len(reports) > 1:
        return Comparison(reports).text(**view)
    return report_text(*reports.values(), **view)


def _convert(reports: dict[str, Report], options: argparse.Namespace) -> None:
    planned: dict[str, Report] = {}
    for pattern in options.output:
        if "{rank}" in pattern:
            each = {pattern.replace("{rank}", str(report.rank or 0)): report for report in reports.values()}
            if len(each) < len(reports):
                raise ValueError(f"cannot write {pattern}: several of the reports have the same rank")
            planned.update(each)
        elif len(reports) > 1:
            planned[pattern] = Comparison(reports).merged()
        else:
            (planned[pattern],) = reports.values()
    for path in planned:
        files.check_writable(path)
        if os.path.exists(path) and any(os.path.samefile(path, source) for source in reports):
            raise ValueError(f"cannot write {path}: it is one of the reports being read")
    for path, report in planned.items():
        files.save(report, path, loss=options.loss, depth=options.depth)


def print_text(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except BrokenPipeError:  # as in `show | head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
