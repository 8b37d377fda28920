import pytest
from job_support import codes, source_of
from two_ranks import TwoRanks, applied, both


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return TwoRanks("ranks_ddp.py", tmp_path_factory.mktemp("ddp"))


def only_finding(ranks, name, code):
    reports = ranks.reports(name)
    assert list(map(codes, reports)) == [[code], [code]]
    assert reports[0].findings[0] == reports[1].findings[0]
    return reports[0].findings[0]


@pytest.mark.parametrize(
    "name",
    [
        "healthy",
        "healthy_bucket_views",
        "healthy_static_graph",
        "healthy_find_unused",
        "healthy_sharded_optimizer",
        "healthy_accumulation",
    ],
)
def test_flow_is_in_the_users_names(ranks, name):
    for rank, report in enumerate(ranks.reports(name)):
        assert (report.rank, report.iterations, report.findings) == (rank, 3, [])
        assert applied(report) == {
            "main_loss": both("model.module.trunk", "model.module.head"),
            "side_loss": both("model.module.side"),
        }
        assert [update.optimizer for update in report.updates] == ["optimizer"]


@pytest.mark.parametrize(
    "name",
    [
        "branch_taken_on_one_rank",
        "branch_taken_only_under_no_sync",
        "averaged_by_hand",
        "penalty_before_the_forward",
        "two_forwards_one_backward",
        "wrappers_forward_called_directly",
        "one_backward_for_each_head",
        "no_sync_forward_after_the_synchronising_one",
        "compiled_around_the_wrapper",
        "backward_inside_the_forward",
        "checkpoint_not_reentrant",
    ],
)
def test_ranks_that_stay_in_step_get_no_warning(ranks, name):
    assert ranks.stayed_in_step(name) and not ranks.raised(name)
    assert list(map(codes, ranks.reports(name))) == [[], []]


@pytest.mark.parametrize(
    ("name", "role", "mark", "reason"),
    [
        ("only_no_sync", "forward", "# forward under no_sync", "no_sync()"),
        ("through_module", "forward", "# past the wrapper", "model.module"),
        ("second_backward_after_the_average", "first", "# is averaged", "a second backward"),
    ],
)
def test_ranks_that_drift_apart_are_told_why(ranks, name, role, mark, reason):
    assert not ranks.stayed_in_step(name)
    finding = only_finding(ranks, name, "ddp-unsynced")
    assert mark in source_of(finding, role)
    assert "optimizer.step()" in source_of(finding, "step")
    assert reason in finding.message
    assert set(finding.parameters) == {parameter.name for parameter in ranks.reports(name)[0].parameters}


def test_an_output_left_out_of_the_loss_is_named(ranks):
    finding = only_finding(ranks, "output_left_out", "ddp-unused")
    assert finding.message.startswith("outputs['side'] was left out of the loss")
    assert set(finding.parameters) == both("model.module.side")
    assert "# side output" in source_of(finding, "output")
    assert "# next forward" in source_of(finding, "raised")


def test_a_layer_that_no_forward_calls_is_named(ranks):
    finding = only_finding(ranks, "layer_never_called", "ddp-unused")
    assert finding.message.startswith("model.module.rare had no part")
    assert set(finding.parameters) == both("model.module.rare")


def test_two_reentrant_checkpoints_are_named(ranks):
    finding = only_finding(ranks, "checkpointed_twice", "ddp-marked-twice")
    assert finding.parameters == ["model.module.shared.weight"]
    assert "# upper" in source_of(finding, "first")
    assert "# lower" in source_of(finding, "second")
    assert "use_reentrant=False" in finding.help[0]


def test_two_backwards_are_named(ranks):
    finding = only_finding(ranks, "two_backwards", "ddp-marked-twice")
    assert set(finding.parameters) == both("model.module.always")
    assert "# first backward" in source_of(finding, "first")
    assert "# second backward" in source_of(finding, "second")


def test_the_buffer_broadcast_is_a_named_write_where_torch_raises(ranks):
    """It moves the buffer's version on torch 2.8, and not on 2.13."""
    if not ranks.raised("buffer_broadcast"):
        assert list(map(codes, ranks.reports("buffer_broadcast"))) == [[], []]
        return
    blamed = [report.findings[0] for report in ranks.reports("buffer_broadcast") if report.findings]
    assert blamed
    for finding in blamed:
        assert finding.code == "inplace-modified"
        assert "broadcast" in finding.message and "model.module.scale" in finding.message
        assert "# broadcasts" in source_of(finding, "write")
        assert "# saves the buffer" in source_of(finding, "saved")
