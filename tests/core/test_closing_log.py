"""The end of the log reuses the latest table, and must still say what the report says."""

import io

import pytest
import torch

from autograd_probe import probe

LOOP = """
model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)), torch.randn(3, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(60):
    optimizer.zero_grad()
    output = model(x)
    fit, size = (output - 1).square().mean(), output.abs().mean()
    total = fit + 0.1 * size
    {late}
    total.backward()
    optimizer.step()
"""
LATE_CHANGES = {
    "none": "pass",
    "a new term": "if step > 20: decay = model[0].weight.square().sum(); total = total + decay",
    "a frozen layer": "model[1].requires_grad_(step < 20)",
    "a warning": "if step == 59: total = total * float('nan')",
}


def flat(text):
    return " ".join(text.split())


def trends_in(text):
    return [line for line in text.splitlines() if "█" in line or "▁" in line]


@pytest.mark.parametrize("steps", [None, "auto"])
@pytest.mark.parametrize("change", LATE_CHANGES)
def test_the_log_ends_as_the_report_does(run, change, steps):
    log = io.StringIO()
    outcome = run(LOOP.format(late=LATE_CHANGES[change]), log=log, steps=steps)
    report = str(outcome.report)
    assert outcome.error is None
    assert len(trends_in(report)) >= 4 and trends_in(log.getvalue()) == trends_in(report)
    assert log.getvalue().rstrip().endswith(report.rstrip().split("\n\n")[-1])


def test_a_sum_that_is_named_after_the_table_was_logged_keeps_its_trend():
    log, weight = io.StringIO(), torch.ones(2, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.01)
    with probe(log=log) as probed:
        for _ in range(20):
            optimizer.zero_grad()
            fit, size = weight.square().sum(), weight.abs().sum()
            total = fit + size
            total.backward()
            optimizer.step()
        probed.name(objective=total)
    trends = trends_in(log.getvalue())
    assert trends[0].startswith("objective") and trends == trends_in(str(probed.report))


def test_an_unseen_update_that_shows_after_the_table_was_logged_gets_a_new_table(run):
    source = """
        seen, unseen = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))
        optimizer, memory = torch.optim.SGD([seen], lr=0.01), unseen.detach().numpy()
        for step in range(20):
            optimizer.zero_grad(); unseen.grad = None
            (seen * unseen).sum().backward()
            optimizer.step()
            if step > 14:
                memory -= 0.01
    """
    log = io.StringIO()
    report = run(source, log=log).report
    assert "as far as the probe could follow" in flat(str(report))
    assert "did not see which gradient went into the update" in flat(log.getvalue())
    assert flat(log.getvalue()).endswith("as far as the probe could follow.")


def test_a_cell_that_is_zero_no_longer_gets_a_new_table(run):
    source = """
        early, late = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))
        optimizer = torch.optim.SGD([early, late], lr=0.01)
        for step in range(30):
            optimizer.zero_grad()
            (early + late * torch.tensor(float(step > 20))).square().sum().backward()
            optimizer.step()
    """
    log = io.StringIO()
    run(source, log=log)
    first, last = log.getvalue().split("stepped by")[1:]
    assert " zero " in first and " zero " not in last.split("Checked")[0]
