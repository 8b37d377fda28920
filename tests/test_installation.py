"""The package works outside the checkout, and the README and the demo show what it really prints."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def output_of(*command, cwd, check=True, **environment):
    done = subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0 or not check, done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_elsewhere(source, tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    target, requirement = tmp_path / "site-packages", f"git+{ROOT.as_uri()}"
    if source == "wheel":
        output_of("git", "clone", "-q", ROOT, "clone", cwd=tmp_path)
        output_of(sys.executable, "-m", "build", "--outdir", ".", "clone", cwd=tmp_path)
        (requirement,) = tmp_path.glob("*.whl")
    output_of(sys.executable, "-m", "pip", "install", "--no-deps", "--target", target, requirement, cwd=tmp_path)
    shutil.copy(ROOT / "examples" / "demo.py", tmp_path)
    with open(tmp_path / "demo.py", "a") as demo:
        demo.write("print(sys.modules['autograd_probe'].__file__)")

    printed = output_of(sys.executable, "demo.py", cwd=tmp_path, PYTHONPATH=str(target))

    assert str(target) in printed
    assert "critic_loss.backward(inputs=list(critic.parameters()))" in printed
    assert "critic_loss" in (tmp_path / "demo-flow.svg").read_text()
    assert "<style" in (tmp_path / "demo-flow.html").read_text()
    assert (target / "autograd_probe" / "py.typed").exists()
    assert (target / "autograd_probe.pth").read_text() == (ROOT / "autograd_probe.pth").read_text()


def test_the_readme_shows_real_output(tmp_path):
    readme = (ROOT / "README.md").read_text()
    programs = re.findall(r"```python\n(.*?)```", readme, re.S)
    error, warning, table = re.findall(r"```text\n(.*?)```", readme, re.S)
    for program, shown in zip(programs, [error.partition("\n\n")[2], warning], strict=True):
        (tmp_path / "train.py").write_text(program)
        assert shown in output_of(sys.executable, "train.py", cwd=tmp_path, check=False)
    (tmp_path / "examples").mkdir()
    (tmp_path / "docs").mkdir()
    shutil.copy(ROOT / "examples" / "readme_picture.py", tmp_path / "examples")
    assert table in output_of(sys.executable, "examples/readme_picture.py", cwd=tmp_path)
