"""Shards, copies, pipelines and collectives on two ranks. `reports` also checks that the probe adds no collective."""

import pytest
import torch
from job_support import codes, source_of
from two_ranks import TwoRanks, applied, both, cells, layers

KINDS = [
    "fsdp2",
    "fsdp2_deep",
    "fsdp2_compiled",
    "fsdp1",
    "fsdp1_flat",
    "tensor_parallel",
    "zero",
    "flat_master",
    "hooks",
]
MAIN, SIDE = both("blocks.0.0", "blocks.1.0", "head"), both("side")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return TwoRanks("ranks_sharding.py", tmp_path_factory.mktemp("sharding"))


def trained(report):
    return {term: layers(parameters) for term, parameters in applied(report).items()}


def only_finding(report, code):
    assert codes(report) == [code]
    return report.findings[0]


@pytest.mark.parametrize(
    "name", [*(f"{kind}_healthy" for kind in KINDS), "fsdp2_no_graph", "fsdp1_checkpointed", "fsdp1_mixed_precision"]
)
def test_a_healthy_job_is_quiet_and_each_loss_trains_its_own_layers(ranks, name):
    for report in ranks.reports(name):
        assert (report.iterations, report.findings) == (3, [])
        assert cells(report, "main_loss") == {("applied", layer) for layer in MAIN}
        behind_cut = both("blocks.0.0", "blocks.1.0")
        assert cells(report, "side_loss") == {("applied", each) for each in SIDE} | {
            ("cut", each) for each in behind_cut
        }
    assert "differ" not in ranks.shown(name) and "drift" not in ranks.shown(name)


@pytest.mark.parametrize("kind", KINDS)
def test_a_detached_term_is_found(ranks, kind):
    for report in ranks.reports(f"{kind}_detached"):
        finding = only_finding(report, "dead-loss")
        assert "side_loss.detach()" in source_of(finding, "cut") and layers(finding.parameters) == SIDE


@pytest.mark.parametrize("kind", KINDS)
def test_a_head_left_out_of_the_loss_is_found(ranks, kind):
    for report in ranks.reports(f"{kind}_left_out"):
        assert layers(only_finding(report, "unreached-parameter").parameters) == SIDE


@pytest.mark.parametrize("kind", KINDS)
def test_a_forgotten_zero_grad_is_found(ranks, kind):
    for report in ranks.reports(f"{kind}_uncleared"):
        assert only_finding(report, "stale-gradient").losses == ["loss"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_layer_that_no_optimizer_has_is_found(ranks, kind):
    """A shard doesn't show whether it was loaded, and so whether that is meant."""
    for report in ranks.reports(f"{kind}_unowned"):
        (finding,) = report.findings
        assert (finding.code, layers(finding.parameters)) == ("unowned-parameter", both("blocks.1.0"))
        assert finding.severity == ("warning" if kind in ("zero", "flat_master") else "note")


@pytest.mark.parametrize("kind", KINDS)
def test_a_write_to_a_saved_tensor_is_found(ranks, kind):
    for report in ranks.reports(f"{kind}_inplace"):
        finding = only_finding(report, "inplace-modified")
        assert "gate *= 2" in source_of(finding, "write") and "sigmoid()" in source_of(finding, "saved")


@pytest.mark.parametrize("name", [*(f"{kind}_nan" for kind in KINDS), "ddp_nan", "averaged_nan", "pipeline_nan"])
def test_a_nan_is_laid_to_the_rank_that_made_it(ranks, name):
    other, maker = ranks.reports(name)
    assert "sqrt()" in source_of(only_finding(maker, "nonfinite-gradient"), "origin")
    if name.startswith(("fsdp1", "flat_master", "tensor_parallel")):  # rank 0 steps on no part of that gradient
        assert codes(other) == []
        return
    finding = only_finding(other, "nonfinite-gradient")
    assert "another rank" in finding.message and "origin" not in [site.role for site in finding.sites]
    assert ranks.shown(name).startswith("NaN or infinity began on rank 1, and also got to rank 0")


def test_frozen_parts_of_a_flat_parameter_are_not_trained(ranks):
    for report in ranks.reports("fsdp1_partly_frozen"):
        assert report.findings == []
        assert trained(report) == {"main_loss": both("blocks.0.0", "head"), "side_loss": {"side.weight"}}


def test_an_optimizer_built_before_the_split_gets_one_finding(ranks):
    for report in ranks.reports("built_before_splitting"):
        finding = only_finding(report, "unowned-parameter")
        assert layers(finding.parameters) == both("blocks.0.0", "blocks.1.0")
        assert "parallelize_module" in source_of(finding, "attached")


def test_a_rank_claims_only_the_updates_of_its_own_shard(ranks):
    for report, own in zip(ranks.reports("partitioned"), ("weight", "bias"), strict=True):
        assert report.findings == []
        assert cells(report, "main_loss") == {("applied" if name.endswith(own) else "unknown", name) for name in MAIN}
    assert ranks.shown("partitioned").startswith("ranks 0-1 agree, as far as the probe could follow")


def test_an_update_out_of_sight_is_not_called_cleared(ranks):
    for report in ranks.reports("steps_fused_into_ddp"):
        assert report.findings == []
        assert cells(report, "main_loss") == {("unknown", name) for name in MAIN}


def test_each_stage_of_a_schedule_is_trained_by_the_loss(ranks):
    for report in ranks.reports("pipeline"):
        assert report.findings == []
        assert [(loss.name, [fate.state for fate in loss.fates]) for loss in report.losses] == [("loss", ["applied"])]


def test_a_backward_that_is_split_in_two_is_not_followed(ranks):
    for report in ranks.reports("pipeline_without_bubbles"):
        assert report.findings == []
        states = {state for loss in report.losses for state, _ in cells(report, loss.name)}
        assert "unknown" in states and states <= {"applied", "unknown"}


@pytest.mark.parametrize("name", ["pipeline", "fsdp2_healthy", "fsdp1_healthy"])
def test_stages_and_shards_are_not_compared(ranks, name):
    assert ranks.shown(name) == "ranks 0-1 have the same findings and flow; their weights were not compared"


def test_ranks_agree_only_if_their_weights_do(ranks):
    assert ranks.stayed_in_step("averaged")
    assert ranks.shown("averaged").startswith("ranks 0-1 agree their weights had the same checksums: 8 trainable")
    drifted = (
        "rank 1 have drifted from those of rank 0 between iterations 0 and 2: model.side.weight, model.side.bias ("
    )
    assert drifted in ranks.shown("averaged_but_for_side")
    assert "unlike those of rank 0 already in iteration 0" in ranks.shown("averaged_from_different_starts")


@pytest.mark.parametrize("way", ["into_a_list", "into_one_tensor", "exchanged", "without_gradients"])
def test_a_collective_that_drops_the_gradient_makes_a_dead_loss(ranks, way):
    for report in ranks.reports(way):
        finding = only_finding(report, "dead-loss")
        assert finding.losses == ["spread_loss"] and "dist.all_" in source_of(finding, "cut")
        assert "torch.distributed.nn.functional.all_" in finding.help[0]


@pytest.mark.parametrize(
    "name", ["with_own_piece", "into_a_list_repaired", "into_one_tensor_repaired", "exchanged_repaired"]
)
def test_a_collective_that_keeps_the_gradient_is_no_fault(ranks, name):
    for report in ranks.reports(name):
        assert report.findings == []
        assert applied(report)["spread_loss"] == both("model.module")


@pytest.mark.parametrize("way", ["into_a_list", "into_one_tensor"])
def test_a_repaired_gather_trains_as_one_process_would_on_both_batches(ranks, way):
    wanted = ranks.weights("both_batches_on_each_rank")
    torch.testing.assert_close(ranks.weights(f"{way}_repaired"), wanted, rtol=1e-5, atol=1e-6)
    with pytest.raises(AssertionError):
        torch.testing.assert_close(ranks.weights(way), wanted, rtol=1e-5, atol=1e-6)
