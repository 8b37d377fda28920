"""Runs the programs and commands of the docs, and checks the output that they show."""

import re
import socket

import pytest
from job_support import ROOT, run, write


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.M | re.S)


def free_port():
    with socket.socket() as trial:
        trial.bind(("127.0.0.1", 0))
        return str(trial.getsockname()[1])


@pytest.mark.parametrize("page", ["jobs.md", "pytest.md", "fix.md", "diff.md"])
def test_the_page_does_what_it_says(tmp_path, page):
    for program in blocks(page, "python"):
        write(tmp_path / re.match(r"# (\S+\.py)\n", program)[1], program)
    steps = [step for block in blocks(page, "console") for step in re.split(r"^\$ ", block, flags=re.M)[1:]]
    assert steps
    meeting = {"PET_MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": free_port()}  # torchrun's flags, as variables
    for step in steps:
        command, *shown = step.splitlines()
        done = run("sh", "-c", f"{command} 2>&1", folder=tmp_path, **meeting)
        assert done.returncode == int("# exits with 1" in command), f"{command}\n{done.stdout}"
        missing = [line for line in shown if line != "..." and line not in done.stdout.splitlines()]
        assert not missing, f"{command}\n{done.stdout}"
