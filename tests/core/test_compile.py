"""torch.compile builds the same graphs under the probe, and as few."""

import pytest
import torch
import torch.nn.functional as F
from scripts import alarms, cell, source_at
from torch import nn
from torch._dynamo.backends.common import aot_autograd

from autograd_probe import probe

pytestmark = pytest.mark.filterwarnings("ignore")


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, incoming):
        return 2 * incoming


class Net(nn.Module):
    def __init__(self, breaks=False):
        super().__init__()
        self.body, self.left, self.right = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), nn.Linear(4, 1), nn.Linear(4, 1)
        self.breaks = breaks

    def forward(self, x):
        hidden = Doubled.apply(self.body(x))
        if self.breaks:
            torch._dynamo.graph_break()
        hidden = torch.utils.checkpoint.checkpoint(torch.sin, hidden, use_reentrant=False)
        return self.left(hidden).exp(), self.right(hidden)


def training(way):
    """Gives a step, its model, and the list to which each compiled graph's operators are added."""
    torch._dynamo.reset()
    torch.manual_seed(0)
    graphs = []

    def compiler(graph, _):
        graphs.append([str(node.target) for node in graph.graph.nodes if node.op == "call_function"])
        return graph.forward

    backend = aot_autograd(fw_compiler=compiler)
    model = Net(breaks=way == "with a break")
    optimizer = torch.optim.Adam(model.parameters())
    if way == "in place":
        model.compile(backend=backend)
    forward = {"in place": model, "function": torch.compile(lambda x: model(x), backend=backend, fullgraph=True)}
    forward = forward.get(way) or torch.compile(model, backend=backend, fullgraph=way == "module")

    def step(call=forward):
        optimizer.zero_grad()
        left, right = call(torch.randn(3, 4))
        left_loss, right_loss = left.square().mean(), F.softplus(right).mean()
        (left_loss + right_loss).backward()
        optimizer.step()

    if way == "whole step":
        whole = torch.compile(lambda: step(model), backend=backend)
        return lambda: whole(), model, graphs
    return step, model, graphs


def result(model, graphs):
    return nn.utils.parameters_to_vector(model.parameters()).tolist(), graphs


WAYS = ["module", "in place", "function", "with a break", "whole step"]


@pytest.mark.parametrize("way", WAYS)
def test_the_same_results_and_graphs_with_a_probe_for_each_step(way):
    step, model, graphs = training(way)
    for _ in range(3):
        step()
    plain = result(model, graphs)
    step, model, graphs = training(way)
    for _ in range(3):
        with probe(log=None) as p:
            step()
        assert alarms(p.report) == []
    assert result(model, graphs) == plain


@pytest.mark.parametrize("way", WAYS)
def test_flow_is_reported_through_compiled_regions(way):
    step, model, _ = training(way)
    with probe(log=None) as p:
        for _ in range(3):
            step()
    assert p.report.findings == []
    assert set(p.report.updates[0].applied) == {f"model.{name}" for name, _ in model.named_parameters()}
    if way != "whole step":
        (total,) = [loss for loss in p.report.losses if loss.root]
        assert cell(p.report, total.name, "model.body.0.weight") == "applied"
        cells = [cell(p.report, "left_loss", f"model.{layer}.weight") for layer in ("body.0", "left", "right")]
        assert cells == ["applied", "applied", "-"]
        assert "not followed" not in str(p.report)


@pytest.mark.parametrize("way", ["module", "in place"])
def test_a_module_that_was_compiled_before_the_block_is_not_compiled_again(way):
    step, _, graphs = training(way)
    step()
    before = len(graphs)
    with probe(log=None):
        step()
    assert len(graphs) == before


@pytest.mark.parametrize("steps", [None, 1])
def test_a_module_that_was_compiled_in_the_block_is_not_compiled_again_when_recording_ends(steps):
    step, _, graphs = training("module")
    with probe(log=None, steps=steps):
        step()
        before = len(graphs)
        step()
    step()
    assert len(graphs) == before


def test_a_write_to_what_a_compiled_region_saved():
    torch._dynamo.reset()
    model = torch.compile(Net(), backend="aot_eager")
    with pytest.raises(RuntimeError, match="inplace"), probe(log=None) as p:
        left, _ = model(torch.randn(3, 4))
        left += 1
        left.sum().backward()
    finding = p.report.findings[0]
    assert (source_at(finding, "saved"), source_at(finding, "write")) == (
        "return self.left(hidden).exp(), self.right(hidden)",
        "left += 1",
    )
