"""The history holds true values from all over the run, for every kind of gradient, and a writer gets them."""

import io
import math

import pytest
import torch
from scripts import cell, source_at
from torch import nn

from autograd_probe import probe
from autograd_probe.capture.checks.step_changes import Comparison

LOOP = """
{model}
optimizer, truth = torch.optim.SGD(model.parameters(), lr=0.01), []
def norm(tensors):
    return math.hypot(*(each.detach().to_dense().abs().double().norm().item() for each in tensors))
for step in range({steps}):
    output = model(x).abs().float()
    fit, size = (output - 1).square().mean(), output.mean()
    optimizer.zero_grad()
    (fit + 0.1 * size).backward()
    before, gradient = [each.clone() for each in model.parameters()], norm(each.grad for each in model.parameters())
    optimizer.step()
    moved = norm(new - old for new, old in zip(model.parameters(), before))
    truth.append([0.1 * size.item(), gradient, moved / norm(before)])
"""
MODELS = {
    "dense": "model, x = nn.Linear(4, 4), torch.randn(3, 4)",
    "large": "model, x = nn.Linear(400, 300), torch.randn(3, 400)",
    "sparse": "model, x = nn.Embedding(9, 4, sparse=True), torch.tensor([1, 1, 5])",
    "complex": "model, x = nn.Linear(4, 4, dtype=torch.cfloat), torch.randn(3, 4, dtype=torch.cfloat)",
    "half": "model, x = nn.Linear(4, 4).half(), torch.randn(3, 4).half() * 8",
}


def training(model="dense", steps=12):
    return "; import math" + LOOP.format(model=MODELS[model], steps=steps)


@pytest.mark.parametrize("model", MODELS)
def test_the_samples_are_true(run, model):
    outcome = run(training(model))
    history = outcome.report.history
    assert history.iterations == [0, 1, 2, 5, 9] and outcome.codes == []
    series = history.losses["size"], history.gradients["model"], history.updates["model"]
    for iteration, *values in zip(history.iterations, *series, strict=True):
        assert values == pytest.approx(outcome.variables["truth"][iteration], rel=0.04)


def test_a_loss_whose_step_was_not_recorded_is_not_added_to_a_later_one(run):
    source = """
        often, rarely = nn.Parameter(torch.ones(1)), nn.Parameter(torch.zeros(1))
        first, second, truth = torch.optim.SGD([often], lr=0.01), torch.optim.SGD([rarely], lr=0.01), []
        for step in range(40):
            first.zero_grad(); second.zero_grad()
            loss = (often + rarely).square().sum()
            loss.backward(); truth.append(loss.item())
            first.step()
            if step % 7 == 0:
                second.step()
    """
    outcome = run(source, steps=range(3, 40, 4))
    history = outcome.report.history
    values = dict(zip(history.iterations, history.losses["loss"], strict=True))
    for iteration in 3, 7, 11, 15:
        assert values[iteration] == pytest.approx(outcome.variables["truth"][iteration], rel=1e-4)


def test_a_long_history_is_bounded_and_spread(run, monkeypatch):
    monkeypatch.setattr("autograd_probe.analysis.history.MOST_COLUMNS", 12)
    iterations = run(training(steps=400)).report.history.iterations
    assert len(iterations) == 12 and iterations[:3] == [0, 1, 2] and iterations[-1] > 320
    assert max(later - earlier for earlier, later in zip(iterations, iterations[1:], strict=False)) < 100


def test_the_shares_add_up_to_the_gradient_of_parallel_terms(run):
    source = """
        model = nn.Linear(4, 1); optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(3):
            one, other = model(torch.ones(4)).sum(), model(torch.ones(4)).sum()
            optimizer.zero_grad(); (one + 3 * other).backward(); optimizer.step()
    """
    shares = run(source, measure=True).report.history.shares
    assert shares["one"]["model"] == pytest.approx([math.sqrt(5)] * 3, rel=1e-4)
    assert shares["other"]["model"] == pytest.approx([3 * math.sqrt(5)] * 3, rel=1e-4)


def test_the_log_ends_with_trends_and_with_what_was_checked(run):
    log = io.StringIO()
    run(training(steps=30), log=log)
    ending = " ".join(log.getvalue().split())
    assert "█" in ending and "in 9 of them" in ending and "No findings" in ending


def test_the_log_has_the_trends_of_the_report_which_still_has_each_layer(run):
    log = io.StringIO()
    model = "model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.randn(3, 4)"
    report = run("; import math" + LOOP.format(model=model, steps=30), log=log).report
    trends = [line for line in str(report).splitlines() if "█" in line]
    assert len(trends) == 4 and trends == [line for line in log.getvalue().splitlines() if "█" in line]
    assert {"model", "model.0", "model.1"} <= set(report.history.gradients)


ONE_STANDS_STILL = """
moving, still = nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(3, dtype=torch.{dtype}))
optimizer = torch.optim.SGD([moving, still], lr=0.01)
for step in range(30):
    optimizer.zero_grad()
    (moving.sum() + 1e-9 * still.sum()).backward()
    optimizer.step()
"""


@pytest.mark.parametrize(("dtype", "compared", "codes"), [("float32", 0, []), ("bfloat16", 29, ["unchanged-weights"])])
def test_beside_weights_that_train_only_a_coarse_one_is_compared_in_each_step(run, monkeypatch, dtype, compared, codes):
    steps = []
    finish = Comparison.finish
    monkeypatch.setattr(Comparison, "finish", lambda self, update: steps.append(update.event) or finish(self, update))
    assert run(ONE_STANDS_STILL.format(dtype=dtype)).codes == codes
    assert len(steps) == compared


def test_a_gradient_that_is_always_zero_does_not_read_applied(run):
    outcome = run("""
        model = nn.Linear(4, 1); optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(4):
            loss = model(torch.randn(3, 4)).softmax(-1).mean()
            optimizer.zero_grad(); loss.backward(); optimizer.step()
    """)
    assert (outcome.codes, cell(outcome.report, "loss", "model.weight")) == (["zero-gradient"], "zero")


DYING = """
torch.manual_seed(0)
model, x = nn.Linear(4, 1), torch.rand(8, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(60):
    with torch.no_grad():
        model.bias.fill_(-100 if step in {dead} else 1)
    amount = model(x).relu()
    loss = (amount - 2).square().mean()
    optimizer.zero_grad(); loss.backward(); optimizer.step()
"""


def test_a_gradient_that_dies_later_gets_a_note_with_its_line(run):
    report = run(DYING.format(dead=range(7, 60))).report
    (note,) = report.findings
    assert (note.code, note.severity, source_at(note, "origin")) == (
        "zero-gradient",
        "note",
        "amount = model(x).relu()",
    )
    assert "45 checked iterations from iteration 15 on" in note.message
    assert cell(report, "loss", "model.weight") == "applied"


def test_a_gradient_that_comes_back_gets_none(run):
    assert run(DYING.format(dead=range(7, 58))).report.findings == []


@pytest.mark.parametrize(("bound", "words"), [(0, "to zero"), (-1, "no longer follows"), ("step / 10", None)])
def test_a_clip_to_nothing_is_reported_unless_its_bound_rises(run, bound, words):
    findings = run(f"""
        model = nn.Linear(4, 1); optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(4):
            optimizer.zero_grad(); model(torch.randn(3, 4)).square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), {bound})
            optimizer.step()
    """).report.findings
    assert [(each.code, words in each.message) for each in findings] == [("ineffective-clip", True)] * bool(words)


@pytest.mark.parametrize(("length", "notes"), [(10, ["unchanged-weights"]), (58, [])])
def test_a_schedule_that_ends_long_before_the_run_gets_a_note(run, length, notes):
    findings = run(f"""
        model = nn.Linear(4, 1); optimizer = torch.optim.AdamW(model.parameters())
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: max(0, 1 - step / {length}))
        for step in range(60):
            optimizer.zero_grad(); model(torch.randn(3, 4)).square().mean().backward()
            optimizer.step(); scheduler.step()
    """).report.findings
    assert [(each.code, each.severity) for each in findings] == [(code, "note") for code in notes]
    assert all("from iteration 14 on" in each.message for each in findings)


def test_a_model_that_has_converged_gets_no_note(run):
    report = run("""
        model, x = nn.Linear(1, 1), torch.tensor([[-1.0], [0.0], [1.0]])
        optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
        for step in range(120):
            optimizer.zero_grad(); F.mse_loss(model(x), 2 * x + 1).backward(); optimizer.step()
    """).report
    assert (report.history.updates["model"][-3:], report.findings) == ([0, 0, 0], [])


@pytest.mark.parametrize(
    ("loss", "code"),
    [
        ('(torch.div(scores, 0.1, rounding_mode="floor") - 1).square().mean()', "zero-gradient"),
        ("F.cross_entropy(scores.softmax(1)[labels > 0], labels[labels > 0])", "suspect-loss"),
        ("(scores.sum(1, keepdim=True) - labels).cosh().log().mean()", "suspect-loss"),
        ("-(scores.log_softmax(1).gather(1, labels[:, None]) * torch.randn(5)).mean()", "suspect-loss"),
    ],
)
def test_less_usual_spellings_of_a_fault(run, loss, code):
    outcome = run(f"""
        model, labels = nn.Linear(4, 3), torch.tensor([0, 1, 2, 1, 1])
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(4):
            scores = model(torch.randn(5, 4))
            loss = {loss}
            optimizer.zero_grad(); loss.backward(); optimizer.step()
    """)
    assert (outcome.codes, source_at(outcome.finding, "origin")) == ([code], f"loss = {loss}")


@pytest.mark.parametrize(
    "loss",
    ["(rows @ rows.T / (rows.norm(dim=1, keepdim=True) * rows.norm(dim=1))).mean()", "(sums[:, None] * sums).mean()"],
)
def test_a_product_of_all_pairs_may_be_meant(run, loss):
    outcome = run(f"""
        rows = nn.Linear(4, 3)(torch.randn(5, 4))
        sums = rows.sum(1)
        {loss}.backward()
    """)
    assert (outcome.error, outcome.codes) == (None, [])


def test_a_loss_that_overflows_after_growing_is_laid_to_the_learning_rate(run):
    outcome = run("""
        model = nn.Linear(4, 1); optimizer = torch.optim.SGD(model.parameters(), lr=1000)
        for step in range(12):
            optimizer.zero_grad(); model(torch.randn(3, 4)).square().mean().backward(); optimizer.step()
    """)
    assert outcome.finding.code == "nonfinite-loss" and "lower the learning rate" in outcome.finding.help[0]


@pytest.mark.parametrize(("judged", "codes"), [("fake.detach()", ["dead-loss"]), ("fake", [])])
def test_a_generators_term_that_is_cut_from_it_is_dead_although_it_reaches_the_critic(run, judged, codes):
    outcome = run(f"""
        generator, critic, real = nn.Linear(4, 4), nn.Linear(4, 1), torch.randn(3, 4)
        g_opt, c_opt = torch.optim.SGD(generator.parameters()), torch.optim.SGD(critic.parameters())
        for step in range(4):
            fake = generator(real)
            rebuild = F.l1_loss(fake, real)
            fool = F.softplus(-critic({judged})).mean()
            g_opt.zero_grad(); (rebuild + fool).backward(); g_opt.step()
            on_fake, on_real = F.softplus(critic(fake.detach())).mean(), F.softplus(-critic(real)).mean()
            c_opt.zero_grad(); (on_fake + on_real).backward(); c_opt.step()
    """)
    assert outcome.codes == codes
    assert not codes or source_at(outcome.finding, "cut").startswith("fool =")


def test_a_layer_may_die_before_the_step(run):
    outcome = run("""
        body = nn.Linear(4, 4); optimizer = torch.optim.SGD(body.parameters(), lr=0.01)
        for step in range(4):
            optimizer.zero_grad(); nn.Linear(4, 1)(body(torch.randn(3, 4))).square().mean().backward()
            optimizer.step()
    """)
    assert (outcome.error, outcome.report.findings) == (None, [])


def test_a_term_from_numpy_is_not_named_after_its_ingredient(run):
    outcome = run("""
        def overlap(scores):
            scores = scores.detach().numpy()
            return 1 - scores.mean()

        scores = nn.Linear(4, 1)(torch.randn(3, 4))
        (scores.square().mean() + overlap(scores)).backward()
    """)
    assert outcome.report.losses[-1].name == "overlap(scores)"


def train(steps):
    model = nn.Linear(4, 1)
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.01), []
    for _ in range(steps):
        loss = model(torch.ones(4)).square().sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def test_tensorboard_reads_back_what_its_writer_got(tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(tmp_path) as writer, probe(log=None, writer=writer) as p:
        losses = train(12)
    events = reader.EventAccumulator(str(tmp_path)).Reload()
    assert set(events.Tags()["scalars"]) == {"losses/loss", "gradients/model", "updates/model"}
    sent = {event.step: event.value for event in events.Scalars("losses/loss")}
    assert sent == pytest.approx({step: losses[step] for step in p.report.history.iterations}, rel=1e-4)


def test_a_writer_that_raises_is_given_up_with_one_line():
    class Full:
        def add_scalar(self, *_):
            raise OSError("disk full")

    log = io.StringIO()
    with probe(log=log, writer=Full()):
        assert len(train(12)) == 12
    assert log.getvalue().count("disk full") == 1


def test_a_loss_has_the_value_that_its_gradient_belongs_to(run):
    source = """
        weight = nn.Parameter(torch.ones(2)); optimizer = torch.optim.SGD([weight], lr=0)
        for step in range(3):
            loss = (3 * weight).sum()
            loss.data /= 100
            optimizer.zero_grad(); loss.backward(); optimizer.step()
    """
    assert run(source).report.history.losses["loss"] == [6, 6, 6]


def test_an_unsampled_step_that_spoils_a_weight_is_found_among_many_optimizers(run):
    source = """
        weights = nn.ParameterList(torch.ones(2) for _ in range(20))
        optimizers = [torch.optim.SGD([weight], lr=0.01) for weight in weights]
        for step in range(8):
            optimizers[0].param_groups[0]["lr"] = float("inf") if step == 6 else 0.01
            weights.zero_grad()
            torch.stack(list(weights)).sum().backward()
            for optimizer in optimizers:
                optimizer.step()
    """
    (finding,) = [each for each in run(source).report.findings if each.code == "nonfinite-update"]
    assert finding.parameters == ["weights.0"] and finding.iteration == 6


@pytest.mark.parametrize("first_clip", [0, 4, 5])
def test_a_clip_after_the_step_is_found_whenever_it_first_runs(run, first_clip):
    source = f"""
        model = nn.Linear(4, 1); optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(8):
            model(torch.ones(4)).sum().backward()
            optimizer.step()
            if step >= {first_clip}:
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.zero_grad()
    """
    (finding,) = run(source).report.findings
    assert finding.code == "ineffective-clip" and "already applied" in str(finding)


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize("has_turn", ["step % 7 == 6", "step >= 12"])
def test_a_second_optimizers_samples_belong_to_the_iteration_of_its_step(run, has_turn, is_first):
    steps = [f"if {has_turn}: second.step()", "main.step()"][:: 1 if is_first else -1]
    source = f"""
        one, other = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1))
        main, second = torch.optim.SGD([one], lr=1e-9), torch.optim.SGD([other], lr=1e-9)
        for step in range(40):
            main.zero_grad(); second.zero_grad()
            loss = ((one + other) * (step + 1.0)).sum()
            loss.backward()
            {steps[0]}
            {steps[1]}
    """
    history = run(source).report.history
    for series, factor in (history.gradients["one"], 1), (history.gradients["other"], 1), (history.losses["loss"], 2):
        read = {iteration: value for iteration, value in zip(history.iterations, series, strict=True) if value}
        assert len(read) >= 4 and read == pytest.approx({iteration: factor * (iteration + 1) for iteration in read})


def test_an_optimizer_that_takes_over_doubles_no_loss(run):
    source = """
        one, other = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1))
        first, second = torch.optim.SGD([one], lr=1e-9), torch.optim.SGD([other], lr=1e-9)
        for step in range(11):
            loss = (1.5 * (one + other)).sum()
            first.zero_grad(); second.zero_grad(); loss.backward()
            (first if step < 5 else second).step()
    """
    assert run(source).report.history.losses["loss"] == [3] * 6


def test_a_rare_step_that_spoils_a_weight_before_the_main_step_has_its_own_iteration(run):
    source = """
        one, other = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1))
        main, rare = torch.optim.SGD([one], lr=0.01), torch.optim.SGD([other], lr=float("inf"))
        for step in range(12):
            main.zero_grad(); rare.zero_grad(); (one + other).sum().backward()
            if step == 7:
                rare.step()
            main.step()
    """
    (finding,) = [each for each in run(source).report.findings if each.code == "nonfinite-update"]
    assert finding.iteration == 7


def test_a_loss_that_is_named_once_keeps_its_later_values():
    weight = torch.ones(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=1e-9)
    with probe(log=None) as probed:
        for step in range(15):
            optimizer.zero_grad()
            fit = (3 * weight).sum()
            if step == 7:
                probed.name(data_term=fit)
            fit.backward()
            optimizer.step()
    assert probed.report.history.losses == {"data_term": [3] * 6}


CLIPPING = """
model = nn.Linear(4, 1); optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(80):
    optimizer.zero_grad(); model(torch.ones(4)).sum().backward()
    {}
    {}
"""


@pytest.mark.parametrize("steps", ["auto", range(40, 50), range(0, 80, 40)])
def test_a_clip_after_an_unrecorded_step_is_not_said_to_come_before_a_backward(run, steps):
    source = CLIPPING.format("optimizer.step()", "if step > 30: nn.utils.clip_grad_norm_(model.parameters(), 0.1)")
    messages = [finding.message for finding in run(source, steps=steps).report.findings]
    assert len(messages) == (steps != range(0, 80, 40)) and all("already applied" in each for each in messages)


@pytest.mark.parametrize(("last", "codes"), [(40, ["ineffective-clip"]), (79, [])])
def test_a_bound_that_shrinks_is_a_fault_once_it_is_negative(run, last, codes):
    source = CLIPPING.format(f"nn.utils.clip_grad_norm_(model.parameters(), 1 - step / {last})", "optimizer.step()")
    assert run(source).codes == codes
