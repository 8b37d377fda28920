import pytest
from job_support import codes
from two_ranks import TwoRanks, applied, both


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return TwoRanks("ranks_fsdp.py", tmp_path_factory.mktemp("fsdp"))


@pytest.mark.parametrize(
    "name",
    [
        "healthy",
        "healthy_kept_whole",
        "healthy_mixed_precision",
        "healthy_checkpointed",
        "healthy_accumulation",
        "healthy_with_every_option",
    ],
)
def test_flow_is_in_the_users_names(ranks, name):
    for rank, report in enumerate(ranks.reports(name)):
        assert (report.rank, report.iterations, report.findings) == (rank, 3, [])
        assert applied(report) == {
            "main_loss": both("model.blocks.0.0", "model.blocks.1.0", "model.head"),
            "side_loss": both("model.side"),
        }


def test_faults_are_found_through_the_shards(ranks):
    for report in ranks.reports("never_cleared"):
        assert codes(report) == ["stale-gradient"]
    for report in ranks.reports("side_left_out"):
        assert codes(report) == ["unreached-parameter"]
        assert set(report.findings[0].parameters) == both("model.side")
