import os

import pytest

os.environ["AUTOGRAD_PROBE_RAISE"] = "1"
os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs source as train.py under a probe."""
    from scripts import run_source

    monkeypatch.chdir(tmp_path)
    return lambda source, **options: run_source(tmp_path / "train.py", source, options)
