"""Real DeepSpeed on two CPU ranks. `make deepspeed` installs it."""

import importlib.util

import pytest
from job_support import codes, source_of
from two_ranks import TwoRanks, both, cells

pytestmark = [
    pytest.mark.skipif(importlib.util.find_spec("deepspeed") is None, reason="DeepSpeed is not installed"),
    pytest.mark.parametrize("stage", range(4)),
]
BODY = both("body.0", "body.2")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return TwoRanks("ranks_deepspeed.py", tmp_path_factory.mktemp("deepspeed"))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_healthy_job_is_quiet_and_no_cell_is_wrong(ranks, stage, dtype):
    """A parameter in another rank's shard is not followed."""
    for report in ranks.reports(f"stage_{stage}_{dtype}"):
        assert report.findings == []
        for loss, trained, cut in (("main_loss", BODY | both("head"), set()), ("side_loss", both("side"), BODY)):
            found = cells(report, loss)
            assert {name for state, name in found if state in ("applied", "unknown")} == trained
            assert {name for state, name in found if state not in ("applied", "unknown")} == cut
    assert ranks.shown(f"stage_{stage}_{dtype}").startswith("ranks 0-1 agree")


def test_a_detached_term_is_found(ranks, stage):
    for report in ranks.reports(f"stage_{stage}_detached"):
        assert codes(report) == ["dead-loss"] and "detach()" in source_of(report.findings[0], "cut")
        assert {name for _, name in cells(report, "main_loss")} == BODY | both("head")


def test_a_nan_is_laid_to_its_rank_unless_zero_skips_the_step(ranks, stage):
    other, maker = ranks.reports(f"stage_{stage}_nan")
    if stage:
        assert (codes(other), codes(maker), maker.iterations) == ([], [], 3)
    else:
        assert "sqrt()" in source_of(maker.findings[0], "origin") and "another rank" in other.findings[0].message
