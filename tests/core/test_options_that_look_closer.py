"""measure=True and deep=True, and the notes."""

import pytest
import torch
import torch.nn.functional as F
from scripts import alarms, cell, loss_named, source_at
from torch import nn
from torch.utils.checkpoint import checkpoint

from autograd_probe import probe


def test_measuring_fires_no_hook_again_and_restores_what_a_checkpoint_changes():
    def program(block):
        torch.manual_seed(0)
        fired = []
        model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(0.5), nn.Linear(3, 3))
        model[0].weight.register_hook(fired.append)
        model[0].bias.register_post_accumulate_grad_hook(lambda p: fired.append(p.grad.clone()))
        with block:
            hidden = checkpoint(model, torch.randn(4, 3), use_reentrant=False, preserve_rng_state=False)
            hidden.retain_grad()
            hidden.register_hook(fired.append)
            fit, size = hidden.sin().sum(), hidden.square().mean()
            (fit + size).backward()
        return fired, hidden.grad, model.state_dict(), [p.grad for p in model.parameters()], torch.get_rng_state()

    p = probe(log=None, measure=True)
    torch.testing.assert_close(program(p), program(torch.enable_grad()), rtol=0, atol=0)
    assert len(loss_named(p.report, "fit").norms) == 6
    assert "hooks were muted" in p.report.limits[0]


class Counting(torch.autograd.Function):
    calls = 0

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, incoming):
        Counting.calls += 1
        return incoming


def with_backward_hook(x):
    layer = nn.Tanh()
    layer.register_full_backward_hook(lambda *_: None)
    return layer(x)


def with_saved_hooks(x):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.clone(), lambda t: t):
        return x.sin()


@pytest.mark.parametrize(
    ("through", "why"),
    [
        (lambda x: checkpoint(torch.sin, x, use_reentrant=True), "reentrant checkpoint"),
        (Counting.apply, "Counting.backward may have side effects"),
        (with_backward_hook, "backward hook"),
        (with_saved_hooks, "saved-tensor hooks"),
    ],
)
def test_what_cannot_be_measured_says_why(through, why):
    model, Counting.calls = nn.Linear(2, 2), 0
    with probe(log=None, measure=True) as p:
        fit = through(model(torch.ones(2))).sum()
        fit.backward()
    assert (p.report.losses[0].norms, Counting.calls) == ({}, through == Counting.apply)
    assert why in p.report.losses[0].not_measured


def test_a_norm_has_the_terms_weight_and_not_the_scalers_factor():
    weight, scaler = nn.Parameter(torch.ones(4)), torch.amp.GradScaler("cpu")
    with probe(log=None, measure=True) as p:
        pull, push = weight.sum(), -weight[0]
        scaler.scale(3 * pull + push).backward()
    assert (loss_named(p.report, "pull").norms, loss_named(p.report, "push").norms) == (
        {"weight": 6.0},
        {"weight": 1.0},
    )
    assert p.report.overlaps[0].dots == {"weight": -3.0}


@pytest.mark.parametrize(
    ("measure", "used", "unused"), [(False, "maybe-zero", "maybe-zero"), (True, "applied", "maybe-zero")]
)
def test_a_slice_of_a_stack_may_be_zero_until_measured(measure, used, unused):
    left, right = nn.Linear(2, 1), nn.Linear(2, 1)
    optimizer = torch.optim.SGD([*left.parameters(), *right.parameters()])
    with probe(log=None, measure=measure) as p:
        both = torch.stack([left(torch.ones(2)), right(torch.ones(2))])
        fit = both[0].square().sum()
        fit.backward()
        optimizer.step()
    assert (cell(p.report, "fit", "left.bias"), cell(p.report, "fit", "right.bias")) == (used, unused)
    assert p.report.losses[0].norms.get("right.bias") == (0 if measure else None)


@pytest.mark.parametrize(("dtype", "codes"), [(torch.bfloat16, ["unchanged-weights"]), (torch.float32, [])])
def test_an_update_too_small_for_the_dtype_is_a_note(dtype, codes):
    weight = nn.Parameter(torch.ones(4, dtype=dtype))
    optimizer = torch.optim.SGD([weight], lr=1e-4)
    with probe(log=None, measure=True) as p:
        weight.sum().backward()
        optimizer.step()
    assert [(finding.code, finding.severity) for finding in p.report.findings] == [(code, "note") for code in codes]


def test_deep_counts_each_saved_storage_once_and_no_parameter():
    model = nn.Sequential(nn.Linear(10, 20), nn.Tanh(), nn.Linear(20, 1))
    with probe(log=None, deep=True) as p:
        model(torch.randn(8, 10)).sum().backward()
    saved = {module.name: (module.saved_tensors, module.saved_bytes) for module in p.report.modules}
    assert (saved["model.0"], saved["model.1"][1] + saved["model.2"][1]) == ((1, 8 * 10 * 4), 8 * 20 * 4)
    assert "960 B of saved tensors" in p.report.timeline[0].moments[-1].detail


def test_deep_names_the_first_nan_although_no_backward_follows():
    model = nn.Linear(2, 2)
    with pytest.raises(SystemExit), probe(log=None, deep=True) as p:
        masked = model(torch.ones(2)).masked_fill(torch.tensor([True, False]), -torch.inf).softmax(0)
        rooted = (masked - 2).sqrt()
        fit = F.mse_loss(rooted * 2, torch.ones(2))
        raise SystemExit(f"the loss is {fit.item()}")
    (finding,) = p.report.findings
    assert (finding.code, finding.losses, source_at(finding, "origin")) == (
        "nonfinite-loss",
        ["fit"],
        "rooted = (masked - 2).sqrt()",
    )


def test_deep_lets_numpy_change_what_was_not_saved():
    buffer = torch.zeros(2, 4).numpy()
    weight = nn.Parameter(torch.ones(4))
    with probe(log=None, deep=True) as p:
        loss = (torch.from_numpy(buffer)[0] * weight).sum() + (torch.from_numpy(buffer)[1] + weight).sum()
        buffer[1] = 5
        loss.backward()
    assert alarms(p.report) == []


@pytest.mark.parametrize(("column", "codes"), [(0, ["untracked-write"]), (1, [])])
def test_deep_follows_a_saved_column_of_a_numpy_buffer(column, codes):
    buffer = torch.zeros(4, 2).numpy()
    weight = nn.Parameter(torch.ones(4))
    with probe(log=None, deep=True) as p:
        loss = (torch.from_numpy(buffer)[:, 0] * weight).sum()
        buffer[:, column] = 5
        loss.backward()
    assert alarms(p.report) == codes


TRAINING = """
model, spare = nn.Linear(2, 1), nn.Linear(2, 1)
optimizer = torch.optim.SGD([*model.parameters(), *spare.parameters()])
for _ in range(ITERATIONS):
    optimizer.zero_grad()
    model(torch.ones(2)).sum().backward()
    optimizer.step()
"""


@pytest.mark.parametrize(("iterations", "severity"), [(1, "note"), (2, "warning")])
def test_a_verdict_on_the_whole_run_needs_two_iterations(run, iterations, severity):
    finding = run(TRAINING.replace("ITERATIONS", str(iterations))).finding
    assert (finding.code, finding.severity) == ("unreached-parameter", severity)
    assert f"in {iterations} iteration" in finding.message


def test_an_idle_optimizer_and_an_unused_criterion_are_notes(run):
    findings = run("""
        model = nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters())
        forgotten_loss = F.l1_loss(model(torch.ones(2)), torch.ones(1))
        model(torch.ones(2)).sum().backward()
    """).report.findings
    assert [(f.code, f.severity) for f in findings] == [("idle-optimizer", "note"), ("unused-loss", "note")]
    assert findings[1].losses == ["forgotten_loss"]


def test_every_kind_of_cell(run):
    report = run("""
        stem, frozen, cut, cleared, waiting, left_out, ignored, idle = (nn.Linear(2, 2) for _ in range(8))
        frozen.requires_grad_(False)
        optimizer, x = torch.optim.SGD(stem.parameters()), torch.ones(2)
        fit = cleared(waiting(left_out(frozen(stem(cut(x).detach()))))).square().sum()
        extra = ignored(x).square().sum()
        (fit + 0 * extra).backward(inputs=[p for m in (stem, cleared, waiting, ignored) for p in m.parameters()])
        cleared.zero_grad()
        optimizer.step()
    """).report
    states = {"stem": "applied", "frozen": "through", "cut": "cut", "left_out": "excluded", "ignored": "-"}
    states |= {"cleared": "cleared", "waiting": "waiting"}
    assert {module: cell(report, "fit", f"{module}.bias") for module in states} == states
    assert cell(report, "extra", "ignored.bias") == "weight-0"


def test_a_sum_does_not_inherit_what_its_term_did_in_another_backward(run):
    report = run("""
        body, head = nn.Linear(2, 2), nn.Linear(2, 1)
        fit, size = head(body(torch.ones(2))).square().sum(), head.weight.norm()
        total = fit + size
        fit.backward(retain_graph=True)
        total.backward(inputs=list(head.parameters()))
    """).report
    assert (report.reaches("fit", "body"), report.reaches("total", "body")) == (True, False)


def test_iterations_that_look_alike_are_folded_and_an_odd_one_is_kept(run):
    timeline = run("""
        model = nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters())
        for step in range(6):
            optimizer.zero_grad()
            if step == 3:
                extra = model.weight.norm()
                extra.backward()
            fit = model(torch.ones(2)).sum()
            fit.backward()
            optimizer.step()
    """).report.timeline
    assert [
        (each.first, each.count, [(m.kind, m.subject, m.site.line) for m in each.moments]) for each in timeline
    ] == [
        (
            0,
            5,
            [("clear", "optimizer", 5), ("forward", "model", 9), ("backward", "fit", 10), ("step", "optimizer", 11)],
        ),
        (
            3,
            1,
            [
                ("clear", "optimizer", 5),
                ("backward", "extra", 8),
                ("forward", "model", 9),
                ("backward", "fit", 10),
                ("step", "optimizer", 11),
            ],
        ),
    ]
