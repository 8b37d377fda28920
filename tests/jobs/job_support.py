"""Starts real processes, as a user would."""

import os
import subprocess
import sys
import sysconfig
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
PROGRAMS = Path(__file__).parent / "programs"
FORMAT_1 = Path(__file__).parent / "format_1.json"
PROBE = (sys.executable, "-m", "autograd_probe")
PATIENCE = 300  # seconds; only so that a hang ends

# A program with a planted fault: nothing clears the gradients.
STALE = """\
import torch

model = torch.nn.Linear(3, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(3):
    loss = model(torch.ones(2, 3)).square().mean()
    loss.backward()
    optimizer.step()
"""


def environment(**extra):
    inherited = ("RANK", "WORLD_SIZE", "FORCE_COLOR", "NO_COLOR", "PYTEST_ADDOPTS")
    found = {key: value for key, value in os.environ.items() if key not in inherited}
    found["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), found["PATH"]])
    found["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), found.get("PYTHONPATH")]))
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    return {**found, "AUTOGRAD_PROBE_RAISE": "1", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": loopback, **extra}


def start(*command, folder, **variables):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(list(map(str, command)), cwd=folder, env=environment(**variables), text=True, **pipes)


def finish(process):
    try:
        out, err = process.communicate(timeout=PATIENCE)
    finally:
        process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def run(*command, folder, **variables):
    return finish(start(*command, folder=folder, **variables))


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text))
    return path


def codes(report):
    return [finding.code for finding in report.findings if finding.severity != "note"]


def source_of(finding, role):
    return next(site.source for site in finding.sites if site.role == role)
