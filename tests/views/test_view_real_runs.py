"""The views of reports that come from real runs, where what the user came for must not be hidden."""

import math

import pytest
import torch
from scripts import loss_named, run_source

from autograd_probe import load, probe
from autograd_probe.render import render
from autograd_probe.render.measures import cosines, norms_of
from autograd_probe.render.table import flow_table
from autograd_probe.render.trends import row_trends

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
    assert "norm NaN" in render(report, ".md").decode()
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
