"""A finding carries the number of the loop's pass in which it was found."""

import pytest

TWO_STEPS = """
    maker, critic = nn.Linear(4, 4), nn.Linear(4, 1)
    opt_maker, opt_critic = torch.optim.SGD(maker.parameters(), 0.01), torch.optim.SGD(critic.parameters(), 0.01)
    for step in range(12):
        fake = maker(torch.randn(3, 4))
        if step == 7: {early}
        opt_critic.zero_grad()
        critic(fake.detach()).mean().backward()
        opt_critic.step()
        score = critic(fake).exp()
        if step == 7: {late}
        opt_maker.zero_grad()
        score.mean().backward()
        opt_maker.step()
"""


def program(early="pass", late="pass"):
    return TWO_STEPS.format(early=early, late=late)


@pytest.mark.parametrize(
    ("source", "code"),
    [
        (program(early="maker.weight.add_(1)"), "refused-write"),
        (program(late="score.add_(1)"), "inplace-modified"),
        (program(late="score = (score * 0).sqrt()"), "nonfinite-gradient"),
        (program(late="score = score + float('inf')"), "nonfinite-loss"),
    ],
    ids=["before the first step", "between the steps", "at the second step", "a loss between the steps"],
)
@pytest.mark.parametrize("steps", [None, range(5, 10)], ids=str)
def test_it_is_the_loops_own_number(run, source, code, steps):
    findings = run(source, steps=steps).report.findings
    assert {finding.iteration for finding in findings if finding.code == code} == {7}


def test_an_error_between_the_first_two_steps(run):
    assert run(program(late="score.add_(1)").replace("step == 7", "step == 0")).finding.iteration == 0


def test_a_warning_at_a_step(run):
    outcome = run("""
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
        for step in range(12):
            if step == 7: model.bias.requires_grad_(False)
            optimizer.zero_grad(set_to_none=False)
            model(torch.randn(3, 4)).mean().backward()
            optimizer.step()
    """)
    assert (outcome.finding.code, outcome.finding.iteration) == ("frozen-changed", 7)


@pytest.mark.parametrize(("steps", "iteration"), [(range(9, 11), 7), (range(2), None)], ids=["before", "after"])
def test_iterations_are_counted_only_up_to_the_last_recorded_one(run, steps, iteration):
    outcome = run(program(early="fake.sum().backward(); fake.sum().backward()"), steps=steps)
    assert (outcome.finding.code, outcome.finding.iteration) == ("graph-freed", iteration)


def test_a_verdict_on_the_whole_run_has_none(run):
    outcome = run(program().replace("opt_maker.step()", "pass"))
    assert outcome.codes and {finding.iteration for finding in outcome.report.findings} == {None}
