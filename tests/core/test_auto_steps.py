"""steps="auto" sleeps through iterations that repeat themselves, and claims nothing that it didn't see."""

import io
import textwrap

import pytest
import torch
from scripts import cell, source_at

from autograd_probe import probe

SETUP = """
torch.manual_seed(0)
net, head = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)), nn.Linear(4, 1)
optimizer, x = torch.optim.SGD([*net.parameters(), *head.parameters()], lr=0.01), torch.randn(3, 4)
"""


def training(inside="", before="", steps=300):
    body = f"""optimizer.zero_grad()
gate = net(x).sigmoid()
loss = head(gate).square().mean()
{textwrap.dedent(inside)}
loss.backward()
optimizer.step()
"""
    return f"{SETUP}{textwrap.dedent(before)}\nfor step in range({steps}):\n{textwrap.indent(body, '    ')}"


def alarms(outcome):
    return [finding.code for finding in outcome.report.findings if finding.severity != "note"]


def test_it_sleeps_and_changes_no_bit(run):
    asleep, awake = run(training(), steps="auto"), run(training())
    assert asleep.report.iterations < 15
    assert asleep.report.limits == [
        f'{asleep.report.iterations} of 300 iterations were recorded, as steps="auto" allows'
    ]
    assert (asleep.codes, cell(asleep.report, "loss", "head.weight")) == ([], "applied")
    assert torch.equal(asleep.variables["head"].weight, awake.variables["head"].weight)


def test_a_short_run_is_recorded_whole(run):
    report = run(training(steps=4), steps="auto").report
    assert (report.iterations, report.limits) == (4, [])


def test_another_word_is_refused():
    with pytest.raises(TypeError, match="'auto', not 'always'"):
        probe(steps="always")


@pytest.mark.parametrize("when", ["200 <= step < 203", "step % 37 == 36", "step > 150 and step % 2"])
def test_a_new_term_wakes_it(run, when):
    outcome = run(training(f"if {when}:\n    size = gate.norm()\n    loss = loss + size"), steps="auto")
    assert "size" in [loss.name for loss in outcome.report.losses]
    assert outcome.report.iterations < 25 and len(outcome.report.limits) == 1


def test_a_form_that_was_never_recorded_is_a_limit_and_its_parameters_are_not_called_unreached(run):
    before = "rare = nn.Linear(4, 1); optimizer.add_param_group({'params': rare.parameters()})"
    outcome = run(training("if step == 200: loss = loss + rare(gate).sum()", before), steps="auto")
    assert (outcome.codes, cell(outcome.report, "loss", "rare.weight")) == ([], "unknown")
    assert "iteration 200 had a form" in outcome.report.limits[-1]


def test_a_layer_that_is_frozen_later_and_goes_on_changing_is_found(run):
    program = training("net[0].requires_grad_(step < 200)", "optimizer.param_groups[0]['weight_decay'] = 0.1")
    outcome = run(program.replace("zero_grad()", "zero_grad(set_to_none=False)"), steps="auto")
    assert alarms(outcome) == ["frozen-changed"]


@pytest.mark.parametrize(
    ("when", "codes"), [("step % 20 == 19", []), ("step == 170", []), ("False", ["unowned-parameter"])]
)
def test_a_weight_that_is_updated_now_and_then_is_not_called_unowned(run, when, codes):
    program = training("loss = weight * loss + gate.mean()", "weight = nn.Parameter(torch.ones(()))")
    update = f"    if {when}: weight.data -= 0.01 * weight.grad"
    assert alarms(run(program + update, steps="auto")) == codes


def test_a_suspicion_keeps_it_awake_until_it_clears(run):
    outcome = run(training("loss = (head(gate) + (100 if step % 30 == 29 else -100)).relu().mean()"), steps="auto")
    assert "zero-gradient" not in alarms(outcome) and 30 <= outcome.report.iterations < 45


@pytest.mark.parametrize(
    ("old", "new", "code"),
    [
        ("optimizer.zero_grad()", "step < 150 and optimizer.zero_grad()", "stale-gradient"),
        ("optimizer.step()", "optimizer.step(); step > 150 and kept.append(loss)", "graph-retained"),
    ],
)
def test_a_fault_that_begins_late_and_needs_several_iterations_is_found(run, old, new, code):
    assert alarms(run(training(before="kept = []", steps=400).replace(old, new), steps="auto")) == [code]


def test_a_layer_that_is_unfrozen_asleep_and_has_no_optimizer_is_found(run):
    before = "net[0].requires_grad_(False); optimizer = torch.optim.SGD([*net[2].parameters(), *head.parameters()])"
    outcome = run(training("step == 150 and net[0].requires_grad_()", before), steps="auto")
    assert alarms(outcome) == ["unowned-parameter"]
    assert set(outcome.finding.parameters) == {"net.0.weight", "net.0.bias"}


def test_a_loss_that_is_nan_asleep_is_reported_although_its_gradients_are_finite(run):
    outcome = run(training("loss = loss + (float('nan') if step in (150, 160) else 0.0)"), steps="auto")
    assert (alarms(outcome), outcome.finding.iteration) == (["nonfinite-loss"], 150)
    assert "steps=range(149, 151)" in outcome.finding.help[0]


def test_the_log_ends_with_the_length_of_the_whole_run():
    model, log = torch.nn.Linear(2, 1), io.StringIO()
    optimizer = torch.optim.SGD(model.parameters())
    with probe(steps="auto", log=log):
        for _ in range(50):
            optimizer.zero_grad()
            model(torch.ones(2)).sum().backward()
            optimizer.step()
    assert log.getvalue().strip().endswith("No findings in 50 iterations, 6 of them recorded.")


def test_a_layer_that_is_unfrozen_later_is_followed(run):
    outcome = run(training("net[0].requires_grad_(step >= 200)", "net[0].requires_grad_(False)"), steps="auto")
    assert (outcome.codes, cell(outcome.report, "loss", "net.0.weight")) == ([], "applied")


def test_a_form_that_always_varies_falls_asleep(run):
    outcome = run(training("for _ in range(torch.randint(8, ())): loss = loss * 0.99"), steps="auto")
    assert outcome.report.iterations < 25 and outcome.codes == []


@pytest.mark.parametrize("critic_steps", [1, 2, 5])
def test_optimizers_that_take_turns_give_no_alarm(run, critic_steps):
    source = f"""
generator, critic = nn.Linear(2, 2), nn.Linear(2, 1)
generator_opt, critic_opt = (torch.optim.Adam(each.parameters()) for each in (generator, critic))
for step in range(200):
    fake = generator(torch.randn(4, 2))
    critic_loss = F.softplus(critic(fake.detach())).mean() + F.softplus(-critic(torch.ones(4, 2))).mean()
    critic_opt.zero_grad()
    critic_loss.backward()
    critic_opt.step()
    if step % {critic_steps} == {critic_steps} - 1:
        generator_loss = F.softplus(-critic(fake)).mean()
        generator_opt.zero_grad()
        generator_loss.backward()
        generator_opt.step()
"""
    outcome = run(source, steps="auto")
    assert outcome.codes == [] and outcome.report.iterations < 25
    assert cell(outcome.report, "generator_loss", "generator.weight") == "applied"
    assert cell(outcome.report, "generator_loss", "critic.weight") == "cleared"


def test_a_fault_in_a_second_phase_is_found_under_its_own_iteration(run):
    phase = "for step in range(5):\n    (head(x).sum() * (1 if step < 1 else torch.nan)).backward(); optimizer.step()"
    outcome = run(training(steps=100) + phase, steps="auto")
    assert "became NaN or infinite in iteration 101" in outcome.finding.message


def test_a_late_error_gets_the_lines_of_a_recorded_iteration(run):
    outcome = run(training("if step == 200: gate.clamp_(max=0.5)"), steps="auto")
    assert (outcome.finding.code, outcome.finding.grade) == ("inplace-modified", "unknown")  # no one saw the write
    assert "steps=range(199, 201)" in outcome.finding.help[0]
    assert source_at(outcome.finding, "saved") == "loss = head(gate).square().mean()"


def test_no_line_is_lent_to_an_operation_that_no_recorded_iteration_had(run):
    inside = "if step == 200:\n    extra = gate.exp(); extra += 1; loss = loss + extra.sum()"
    outcome = run(training(inside), steps="auto")
    assert [site.role for site in outcome.finding.sites] == ["raised"]


def test_a_late_nan_is_noticed_and_the_help_finds_its_origin(run):
    source = training("loss = loss + (gate * (step < 200)).sqrt().mean()")
    finding = run(source, steps="auto").finding
    assert (finding.code, [site.role for site in finding.sites]) == ("nonfinite-gradient", ["step"])
    assert "steps=range(200, 201)" in finding.help[0]
    assert ".sqrt()" in source_at(run(source, steps=range(200, 201)).finding, "origin")


@pytest.mark.parametrize("fused", [False, True])
def test_an_overflow_that_a_scaler_skips_is_no_alarm(run, fused):
    source = f"""
optimizer, scaler = torch.optim.Adam(head.parameters(), fused={fused}), torch.amp.GradScaler("cpu")
for step in range(100):
    optimizer.zero_grad()
    scaler.scale(head(x * (1e36 if step == 50 else 1)).mean()).backward()
    scaler.step(optimizer)
    scaler.update()
"""
    outcome = run(SETUP + source, steps="auto")
    assert alarms(outcome) == [] and outcome.report.iterations < 15
