"""The views of reports that come from real runs, where what the user came for must not be hidden."""

import math

import pytest
import torch
from scripts import loss_named, run_source
from test_view_picture import drawn, shapes, words

from autograd_probe import load, probe
from autograd_probe.render import render
from autograd_probe.render.measures import cosines, norms_of
from autograd_probe.render.memory import saved_for_backward
from autograd_probe.render.table import flow_table
from autograd_probe.render.trends import row_gradients, row_trends

FREED = """
    encoder, head, decoder, prior = nn.Linear(4, 4), nn.Linear(4, 1), nn.Linear(4, 4), nn.Linear(4, 1)
    x = torch.randn(3, 4)
    z = encoder(x).tanh()
    head(z).mean().backward()
    prior_loss = prior(x).square().mean()
    rebuild_loss = (decoder(z) - x).square().mean()
    size_loss = z.abs().mean()
    {}.backward()
"""


def row_of(text, table, name):
    """Returns the words in a row of the text table with this corner."""
    block = next(block for block in text.split("\n\n") if block.startswith(table))
    return next(line.split()[1:] for line in block.splitlines() if line.startswith(f"{name} "))


def test_the_guilty_term_of_a_sum_is_in_the_headline_the_picture_and_the_timeline(tmp_path):
    report = run_source(tmp_path / "train.py", FREED.format("(prior_loss + 0.5 * rebuild_loss)"), {}).report
    finding = report.findings[0]
    assert ".backward(), rebuild_loss needs the graph of encoder" in finding.message
    term = finding.path[1] if finding.path[1].kind == "loss" else finding.path[2]
    assert (term.kind, term.label, term.site.line) == ("loss", "rebuild_loss", 7)
    assert "the term that leads there" in render(report, ".dot").decode()
    assert report.timeline[-1].moments[-1].detail == "fails in rebuild_loss"


@pytest.mark.parametrize(
    ("loss", "headline"),
    [
        ("(size_loss + prior_loss + rebuild_loss)", "size_loss and rebuild_loss need the graph"),
        ("torch.stack([prior_loss, size_loss]).sum()", "size_loss needs the graph"),
        ("(size_loss + rebuild_loss)", "(size_loss + rebuild_loss).backward() needs the graph"),
        ("rebuild_loss", "rebuild_loss.backward() needs the graph"),
    ],
)
def test_terms_are_named_only_if_others_are_innocent(tmp_path, loss, headline):
    assert headline in run_source(tmp_path / "train.py", FREED.format(loss), {}).finding.message


def test_a_norm_that_is_not_finite_is_not_hidden_by_its_finite_neighbours(tmp_path):
    source = """
        net = nn.Linear(2, 2)
        nn.init.zeros_(net.bias)
        fit = net(torch.ones(2)).sum()
        broken = net.weight.sum() + net.bias.abs().sqrt().sum()
        steep = net.weight.sum() + net.bias.sqrt().sum()
        (fit + broken + steep).backward()
    """
    run_source(tmp_path / "train.py", source, {"measure": True}).report.save(tmp_path / "report.json")
    report = load(tmp_path / "report.json")
    broken = norms_of(loss_named(report, "broken"))
    assert broken["net.weight"] == 2 and math.isnan(broken["net.bias"])
    assert row_of(str(report), "gradient norm", "net") == ["2.45", "NaN", "inf"]
    assert "norm **NaN**" in render(report, ".md").decode()
    assert cosines(report, flow_table(report)) == []


def test_a_large_finite_gradient_has_a_finite_norm():
    weight = torch.nn.Parameter(torch.ones(10_000))
    with probe(log=None, measure=True) as p:
        loss = (weight * 1e30).sum()
        loss.backward()
    assert p.report.losses[0].norms == {"weight": pytest.approx(1e32)}


def test_one_nan_in_a_long_history_shows_in_its_trend(tmp_path):
    source = """
        net = nn.Linear(2, 1)
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        for _ in range(200):
            net(torch.ones(2)).sum().backward()
            optimizer.step()
    """
    report = run_source(tmp_path / "train.py", source, {}).report
    count = len(report.history.iterations)
    assert count > 12
    for index in range(count):
        report.history.gradients["net"] = [1.0] * index + ["nan"] + [1.0] * (count - index - 1)
        ((trend, _),) = row_trends(report, flow_table(report).rows)
        assert "!" in trend.bars


def test_the_cosine_of_a_lazy_term_uses_the_norms_of_its_own_iteration(tmp_path):
    source = """
        weight = nn.Parameter(torch.ones(2))
        for step in range(2):
            fit = (10**step * weight[0] ** 2).exp().log()
            size = weight.square().sum()
            loss = fit + size
            if step == 0:
                penalty = weight.prod()
                loss = loss + penalty
            loss.backward()
    """
    report = run_source(tmp_path / "train.py", source, {"measure": True}).report
    found = {frozenset([each.first, each.second]): each.value for each in cosines(report, flow_table(report))}
    assert found[frozenset(["fit", "penalty"])] == pytest.approx(math.sqrt(0.5))


ADAPTED = """
    class Adapted(nn.Module):
        def __init__(self):
            super().__init__()
            self.base = nn.Linear(32, 32).requires_grad_(False)
            self.down, self.up = nn.Linear(32, 2, bias=False), nn.Linear(2, 32, bias=False)
            self.is_on = True
        def forward(self, x):
            return self.base(x) + self.up(self.down(x)) if self.is_on else self.base(x)
    def block():
        parts = {name: Adapted() for name in ("query", "key", "value", "out")}
        return nn.ModuleDict({"norm": nn.LayerNorm(32).requires_grad_(False), **parts})
    model = nn.ModuleDict({"blocks": nn.ModuleList(block() for _ in range(6)), "spare": nn.Linear(3, 3)})
    model.spare.requires_grad_(False)
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.01)
    # CHANGE
    for _ in range(3):
        hidden = torch.randn(2, 32)
        for layer in (layer for each in model.blocks for layer in each.values()):
            hidden = layer(hidden)
        loss = hidden.square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
"""


def states_by_row(report, **options):
    return {row.name: row.routing.cells[0].state for row in flow_table(report, **options).rows}


def test_adapters_on_a_frozen_base_take_a_few_rows_whatever_they_are_called(tmp_path):
    outcome = run_source(tmp_path / "train.py", ADAPTED, {})
    report, parameters = outcome.report, list(outcome.variables["model"].parameters())
    assert states_by_row(report) == {
        "model.blocks.*.down": "applied",
        "model.blocks.*.up": "applied",
        "model.spare": "",
        "model.blocks.0.norm and 1 more": "frozen",
        "model (rest of the frozen base)": "through",
    }
    in_rows = [name for row in flow_table(report).rows for name in row.parameters()]
    assert sorted(in_rows) == sorted(parameter.name for parameter in report.parameters)
    trainable, frozen = (sum(p.numel() for p in parameters if p.requires_grad is flag) for flag in (True, False))
    for ending in (".txt", ".md", ".dot"):
        assert f"model has {trainable:,} trainable and {frozen:,} frozen elements" in render(report, ending).decode()
    assert "model.blocks.*.key.down" in states_by_row(report, depth=1)


def test_an_adapter_that_is_left_out_keeps_a_row_of_its_own(tmp_path):
    source = ADAPTED.replace("# CHANGE", "model.blocks[3].key.is_on = False")
    rows = states_by_row(run_source(tmp_path / "train.py", source, {}).report)
    assert (rows["model.blocks.*.up (23 of 24)"], rows["model.blocks.3.key.up"]) == ("applied", "")


def test_a_report_that_does_not_say_what_is_trainable_gets_the_rows_and_trends_but_no_counts(tmp_path):
    report = run_source(tmp_path / "train.py", ADAPTED, {}).report
    recorded = report.history.gradients.pop("model.blocks.*.up")
    for parameter in report.parameters:
        parameter.trainable = None
    (row,) = [row for row in flow_table(report).rows if row.name == "model.blocks.*.up"]
    assert row_gradients(report, row) == pytest.approx(recorded, rel=1e-4)
    assert "frozen base" in str(report) and "elements" not in str(report)


def test_a_network_that_is_frozen_for_a_part_of_each_step_is_trainable(tmp_path):
    source = """
        net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
        for flag in (True, False):
            net[1].requires_grad_(flag)
            net(torch.ones(2)).sum().backward()
    """
    assert {each.trainable for each in run_source(tmp_path / "train.py", source, {}).report.parameters} == {True}


HEADS = """
    trunk, proposer = nn.Linear(4, 4), nn.Linear(4, 4)
    heads = nn.ModuleDict({name: nn.Linear(4, 1) for name in ("label", "box", "mask", "depth", "joints", "track")})
    features = trunk(torch.randn(3, 4))
    proposals = proposer(features)
    pooled = features * proposals.detach()
    losses = {"proposal_loss": proposals.square().mean()}
    for name, head in heads.items():
        losses[name + "_loss"] = head(pooled).square().mean()
    total = sum(losses.values())
    total.backward()
"""


def test_a_cut_that_many_terms_meet_is_drawn_once(tmp_path):
    report = run_source(tmp_path / "train.py", HEADS, {}).report
    svg = drawn(report)
    assert len(shapes(svg, "edge", "cut")) == 1
    ((place, losses),) = map(words, shapes(svg, "node", "cuts"))
    assert (place.endswith("cut, line 6"), losses) == (True, "losses 2–7")
    assert [words(edge) for edge in shapes(drawn(report, loss="box_loss"), "edge", "cut")] == [["cut, line 6"]]


def test_losses_that_one_line_cuts_off_share_a_line_in_the_box(tmp_path):
    source = HEADS.replace(', "depth", "joints", "track"', "")
    boxes = shapes(drawn(run_source(tmp_path / "train.py", source, {}).report), "node", "module")
    (shown,) = [words(box) for box in boxes if words(box)[0] == "proposer"]
    assert "losses 2–4" in shown and shown.count("cut, line 6") == 1


def test_a_cell_with_several_outcomes_breaks_between_them(tmp_path):
    source = """
        stages = nn.ModuleList(nn.Linear(4, 4) for _ in range(4))
        boxes, losses = torch.ones(4), {}
        for index, stage in enumerate(stages):
            boxes = stage(boxes.detach())
            for kind in ("box", "size", "class"):
                losses[f"{kind}_{index}"] = boxes.square().sum()
        sum(losses.values()).backward()
    """
    lines = str(run_source(tmp_path / "train.py", source, {}).report).splitlines()
    first = next(index for index, line in enumerate(lines) if line.startswith("stages.0"))
    assert lines[first].endswith("waiting (1 of 4);") and lines[first + 1].endswith("  cut, line 5 (3 of 4)")


def test_a_loss_belongs_only_to_the_boxes_and_cuts_that_it_gets_to(tmp_path):
    report = run_source(tmp_path / "train.py", HEADS, {}).report
    assert {edge.source: edge.losses for edge in report.edges if edge.cut}["heads.box"] == ["box_loss"]
    assert {words(node)[0] for node in shapes(drawn(report), "module", "loss-2")} == {"heads.box", "trunk"}


def test_each_arrow_of_a_measured_picture_has_the_norm_in_the_box_that_it_enters(tmp_path):
    source = """
        trunk, head = nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)
        nn.init.constant_(trunk.weight, 2), nn.init.constant_(head.weight, 3)
        hidden = trunk(torch.full([1], 5.0))
        fit = head(hidden).sum()
        broken = (hidden - 10).abs().sqrt().sum()
        (fit + broken).backward()
    """
    svg = drawn(run_source(tmp_path / "train.py", source, {"measure": True}).report)
    assert sorted(words(edge) for edge in shapes(svg, "edge", "flow")) == [["1", "10"], ["1", "15"], ["2", "NaN"]]


def test_saved_memory_is_shown_by_layer_and_by_line(tmp_path):
    source = """
        body = nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(3)))
        head = nn.Linear(64, 1)
        hidden = body(torch.randn(16, 64))
        head(hidden.exp()).sum().backward()
    """
    report = run_source(tmp_path / "train.py", source, {"deep": True}).report  # each activation has 4 KiB
    assert saved_for_backward(report) == [
        ("body (in all)", "16.0 KiB", "4 tensors"),
        ("body.*.1 (Tanh)", "12.0 KiB", "3 tensors"),
        ("body.0.0 (Linear)", "4.0 KiB", "1 tensor"),
    ]
    assert [size for _, size, _ in saved_for_backward(report, 2)] == ["16.0 KiB", "8.0 KiB", "4.0 KiB", "4.0 KiB"]
    assert ["body", "waiting", "16.0", "KiB"] in map(str.split, str(report).splitlines())
    assert "| `hidden = body(torch.randn(16, 64))` | 16.0 KiB |" in render(report, ".md").decode()
    shown = " ".join(words(drawn(report)))
    assert "saves 16.0 KiB at line 4" in shown
    assert "20.0 KiB was saved, with 16.0 KiB at line 4, 4.0 KiB at line 5" in shown


def test_the_column_of_saved_memory_adds_up_and_long_names_lose_whole_steps(tmp_path):
    source = """
        layers = nn.Sequential(nn.Linear(64, 64).requires_grad_(False), nn.Linear(64, 64), nn.Tanh())
        model = nn.ModuleDict({"a_long_name_for_a_backbone": nn.ModuleDict({"its_transformer": layers})})
        del layers
        model.a_long_name_for_a_backbone.its_transformer(torch.randn(16, 64)).sum().backward()
    """
    report = run_source(tmp_path / "train.py", source, {"deep": True}).report
    for ending in (".txt", ".md"):
        assert "4.0 KiB more was saved in other layers" in render(report, ending).decode().replace("\\", "")
    assert " …its_transformer.{1,2} " in str(report)


def test_a_box_names_no_line_of_another_backward(tmp_path):
    source = """
        critic, other = nn.Linear(64, 1), nn.Linear(64, 1)
        critic(torch.randn(8, 64)).sum().backward()
        (critic(torch.randn(4, 64)).sum() + other(torch.randn(16, 64)).sum()).backward()
    """
    shown = words(drawn(run_source(tmp_path / "train.py", source, {"deep": True}).report))
    assert {"saves 2.0 KiB", "saves 4.0 KiB at line 4"} <= set(shown)
