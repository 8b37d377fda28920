"""The inside of a graph is seen in each way in which jobs use torch.compile, and "not followed" where it can't be."""

import collections
import shutil
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from compiled_programs import run_with, summary
from scripts import cell
from torch._dynamo.utils import counters

from autograd_probe import probe
from autograd_probe.capture.internals import compiled_functions
from autograd_probe.capture.state import compiled_graphs
from autograd_probe.capture.tracking import compiled_calls

NET = """
class Net(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.body = nn.Linear(4, width)
        self.left, self.right, self.spare = (nn.Linear(width, width) for _ in range(3))

    def forward(self, x):
        hidden = self.body(x)
        fit = self.left(hidden).square().mean()
        size = self.right(hidden.detach()).abs().mean()
        return fit + 0.5 * size, fit, size, self.spare(hidden)

model = Net()
"""
LOOP = """
optimizer = torch.optim.{optimizer}(model.parameters(), lr=0.01, weight_decay=0.1)

def update():
    optimizer.step()

{update}
for size in {sizes}:
    optimizer.zero_grad()
    total, fit, size, spare = model(torch.randn(size, 4))
    {backward}
    update()
print(hash(nn.utils.parameters_to_vector(model.parameters()).detach().numpy().tobytes()))
"""


def program(setup="model = compiled(model)", backward="total.backward()", sizes=(3, 3, 3), optimizer="SGD", update=""):
    return NET + setup + LOOP.format(backward=backward, sizes=sizes, optimizer=optimizer, update=update)


def row(report, loss, model="model"):
    return [cell(report, loss, f"{model}.{layer}.weight") for layer in ("body", "left", "right", "spare")]


def assert_seen_inside(outcome, model="model"):
    assert outcome.error is None
    assert row(outcome.report, "fit", model) == ["applied", "applied", "-", "-"]
    assert row(outcome.report, "size", model) == ["cut", "-", "applied", "-"]
    assert outcome.report.limits == []


def test_a_head_that_gets_only_zeros_is_unreached_and_its_decay_is_said(tmp_path):
    outcome = run_with("aot_eager", tmp_path, program())
    assert_seen_inside(outcome)
    assert outcome.codes == ["unreached-parameter"]
    assert outcome.finding.parameters == ["model.spare.weight", "model.spare.bias"]
    assert "weight decay" in outcome.finding.notes[0]
    assert outcome.variables["model"].spare.weight.grad.count_nonzero() == 0


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
def test_inductor_takes_from_its_cache_what_it_built_without_the_probe(tmp_path):
    plain = run_with("inductor", tmp_path, program(), options=None)
    probed = run_with("inductor", tmp_path, program())
    assert (counters["aot_autograd"]["autograd_cache_hit"], counters["aot_autograd"]["autograd_cache_miss"]) == (1, 0)
    assert probed.printed == plain.printed
    assert_seen_inside(probed)
    assert summary(probed.report) == summary(run_with(None, tmp_path, program()).report)


def test_each_graph_is_worked_out_once_also_after_a_recompilation(tmp_path, monkeypatch):
    calls = collections.Counter()

    def count(owner, name):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args: calls.update([name]) or original(*args))

    count(compiled_graphs, "read_trace")
    count(compiled_functions, "reach_of")
    count(compiled_calls, "Evaluation")
    assert_seen_inside(run_with("aot_eager", tmp_path, program(sizes=(3, 3, 3, 4, 5, 6, 3, 4))))
    assert counters["stats"]["unique_graphs"] == 2
    assert calls == {"read_trace": 4, "reach_of": 2, "Evaluation": 2}  # for its Function, and for its writes


@pytest.mark.parametrize("optimizer", ["SGD", "AdamW"])
def test_a_compiled_step_is_seen_at_its_own_line(optimizer, tmp_path):
    source = program(optimizer=optimizer, update="update = compiled(update)")
    probed = run_with("aot_eager", tmp_path, source)
    graphs = counters["stats"]["unique_graphs"]
    assert_seen_inside(probed)
    assert [update.steps for update in probed.report.updates] == [3]
    assert summary(probed.report) == summary(run_with(None, tmp_path, source).report)
    assert probed.printed == run_with("aot_eager", tmp_path, source, options=None).printed
    assert graphs == counters["stats"]["unique_graphs"]


@pytest.fixture
def process_group(tmp_path):
    dist.init_process_group("gloo", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.usefixtures("process_group")
@pytest.mark.parametrize("wrapped", ["compiled(DDP(model, bucket_cap_mb=1))", "DDP(compiled(model))"])
def test_ddp_splits_the_graph_and_nothing_is_lost(wrapped, tmp_path):
    setup = f"DDP = nn.parallel.DistributedDataParallel\nmodel = Net(600)\nmodel = {wrapped}"  # over 1 MB a layer
    source = program(setup, backward="(total + spare.sum()).backward()")
    probed = run_with("aot_eager", tmp_path, source)
    assert counters["aot_autograd"]["ok"] > counters["stats"]["unique_graphs"]
    assert_seen_inside(probed, "model.module")
    assert summary(probed.report) == summary(run_with(None, tmp_path, source).report)
    assert probed.printed == run_with("aot_eager", tmp_path, source, options=None).printed


@pytest.mark.usefixtures("process_group")
@pytest.mark.parametrize(
    ("context", "called", "reason"),
    [
        ("contextlib.nullcontext()", "model", ""),
        ("model.no_sync()", "model", "no_sync"),
        ("torch.enable_grad()", "net", "came from"),
    ],
)
@pytest.mark.parametrize("net", ["nn.Sequential(nn.Linear(4, 4))", "Net()"])  # Dynamo finds no graph in the first
def test_a_backward_that_compiled_ddp_does_not_average(net, context, called, reason, tmp_path):
    source = f"""
        import contextlib
        class Net(nn.Linear):
            def __init__(self):
                super().__init__(4, 4)

            def forward(self, x):
                return super().forward(x).tanh()

        net = {net}
        model = compiled(nn.parallel.DistributedDataParallel(net))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(3):
            optimizer.zero_grad()
            with {context}:
                {called}(torch.randn(3, 4)).square().mean().backward()
            optimizer.step()
    """
    outcome = run_with("aot_eager", tmp_path, source)
    assert (outcome.error, outcome.codes) == (None, ["ddp-unsynced"] if reason else [])
    assert not reason or reason in str(outcome.report)


TWO_TERMS = "first, second = 2 * fit, 3 * size; (first + second).backward()"


def lacking(*_):
    raise AttributeError("this torch keeps it elsewhere")


def test_without_dynamos_graph_reach_is_still_known_and_the_rest_is_said(tmp_path, monkeypatch):
    monkeypatch.setattr(compiled_graphs, "read_trace", compiled_functions.reading()(lacking))
    outcome = run_with("aot_eager", tmp_path, program(backward=TWO_TERMS))
    assert row(outcome.report, "first") == ["applied", "applied", "-", "-"]
    assert outcome.codes == ["unreached-parameter"]
    assert "only which result reaches which parameter" in outcome.report.limits[0]


@pytest.mark.parametrize("backward", [TWO_TERMS, "first = 2 * fit; first.backward()"])
def test_without_the_backward_graph_the_cells_are_not_followed(backward, tmp_path, monkeypatch):
    monkeypatch.setattr(compiled_functions, "_code_of_backward", lacking)
    outcome = run_with("aot_eager", tmp_path, program(backward=backward))
    assert (outcome.error, outcome.codes) == (None, [])
    assert {fate.state for loss in outcome.report.losses for fate in loss.fates} == {"unknown"}
    assert row(outcome.report, "first") == ["unknown"] * 4
    assert "not followed: a compiled" in str(outcome.report)


def test_compiled_autograd_builds_the_same_graphs_and_no_cell_is_wrong(tmp_path):
    setup = "torch._dynamo.config.compiled_autograd = True\nmodel = compiled(model)"
    source = program(setup + "\nrun = compiled(lambda loss: loss.backward())", backward="run(fit + size)")
    plain = run_with("aot_eager", tmp_path, source, options=None)
    graphs = counters["stats"]["unique_graphs"], counters["compiled_autograd"]["captures"]
    probed = run_with("aot_eager", tmp_path, source)
    assert graphs == (counters["stats"]["unique_graphs"], counters["compiled_autograd"]["captures"])
    assert graphs[1] == 1
    assert probed.printed == plain.printed
    assert_seen_inside(probed)


def compiled_globals(scope):
    return {name: value for name, value in scope.items() if name.startswith("__compiled_fn")}


def test_compiled_graphs_are_left_as_they_were():
    torch._dynamo.reset()
    model = torch.compile(torch.nn.Linear(2, 2), backend="aot_eager")
    scope = vars(torch._dynamo.external_utils)  # where Dynamo keeps the graphs of torch's own modules
    model(torch.ones(2))
    before = compiled_globals(scope)
    with probe(log=None):
        assert compiled_globals(scope) != before
        model(torch.ones(3, 2))
    after = compiled_globals(scope)
    assert len(after) == len(before) + 1 and after.items() >= before.items()
    assert not [each for each in after.values() if "autograd_probe" in each.__code__.co_filename]


def test_dynamo_is_imported_only_by_the_program_and_is_followed_from_then_on(tmp_path):
    source = """
import sys, torch, autograd_probe
with autograd_probe.probe(log=None):
    assert "torch._dynamo" not in sys.modules
    cut = torch.compile(lambda x: x.sum().detach(), backend="aot_eager")
    cut(torch.ones(2, requires_grad=True)).backward()
"""
    (tmp_path / "train.py").write_text(source)
    result = subprocess.run([sys.executable, "train.py"], cwd=tmp_path, capture_output=True, text=True)
    assert "cut     train.py:5" in result.stderr


def test_steps_of_another_optimizer_while_the_probe_sleeps_are_no_compiled_step(run):
    source = """
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
        for_head = torch.optim.SGD(model[1].parameters(), lr=0.01)
        for_all = torch.optim.SGD(model.parameters(), lr=0.01)
        for optimizer in [for_head] * 60 + [for_all] * 200:
            for_head.zero_grad()
            model(torch.randn(3, 4)).square().mean().backward()
            optimizer.step()
    """
    assert not [limit for limit in run(source, steps="auto").report.limits if "compiled" in limit]
