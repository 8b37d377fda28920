"""Runs one program with and without torch.compile. It marks what is to be compiled with `compiled(...)`."""

import textwrap

from scripts import run_source


def run_with(backend, folder, program, options=()):
    """With backend=None nothing is compiled, and with options=None there is no probe."""
    compiled = f"torch.compile(code, backend={backend!r})" if backend else "code"
    source = f"\ncompiled = lambda code: {compiled}\n" + textwrap.dedent(program)
    return run_source(folder / "train.py", source, None if options is None else dict(options))


def summary(report):
    findings = [(f.code, f.parameters, f.losses, [(s.role, s.line) for s in f.sites], f.help) for f in report.findings]
    cells = {
        (loss.name, parameter): (fate.state, fate.site and fate.site.line)
        for loss in report.losses
        for fate in loss.fates
        for parameter in fate.parameters
    }
    return findings, {loss.name: loss.terms for loss in report.losses}, cells, report.limits
