"""The sampled checks rest between samples, and no report is the worse for it."""

import pytest

from autograd_probe.capture.checks.registry import Checks
from autograd_probe.capture.checks.term_values import TermValues

LOOP = """
torch.manual_seed(0)
body, head, x = nn.Linear(4, 4), nn.Linear(4, 1), torch.randn(8, 4)
first, second = torch.optim.SGD(body.parameters(), lr=0.01), torch.optim.Adam(head.parameters(), lr=0.01)
def backward():
    output = head(body(x).relu())
    fit, size = (output - 1).square().mean(), output.abs().mean()
    (fit + 0.1 * size).backward()
def clear():
    first.zero_grad(); second.zero_grad()
for step in range(70):
    {step}
"""
USUAL = "clear(); backward(); first.step(); second.step()"
STEPS = {
    "usual": USUAL,
    "a backward for each optimizer": "clear(); backward(); first.step(); clear(); backward(); second.step()",
    "accumulation": "clear(); backward(); backward(); first.step(); second.step()",
    "a rare optimizer": "clear(); backward(); first.step(); step % 7 or second.step()",
    "a closure": "first.step(lambda: (clear(), backward())); second.step()",
    "by hand": "clear(); backward(); [p.data.sub_(0.01 * p.grad) for p in (*body.parameters(), *head.parameters())]",
    "units that die": f"step != 22 or body.bias.data.fill_(-99); {USUAL}",
    "frozen with a gradient": "step != 42 or head.requires_grad_(False); first.zero_grad(); "
    "second.zero_grad(set_to_none=False); backward(); first.step(); second.step()",
    "a probe for one iteration": f"with probe(log=None) if step == 42 else torch.enable_grad(): {USUAL}",
    "a probe between two backwards": "clear(); backward()\n"
    "    with probe(log=None) if step == 42 else torch.enable_grad(): backward(); first.step(); second.step()",
}


def values_in(report):
    return report.history, [(finding.code, finding.message) for finding in report.findings], report.checked


@pytest.mark.parametrize("options", [{}, {"steps": "auto"}, {"steps": range(0, 70, 4)}], ids=str)
@pytest.mark.parametrize("step", STEPS)
def test_the_report_is_that_of_checks_that_never_rest(run, monkeypatch, step, options):
    source = "; from autograd_probe import probe" + LOOP.format(step=STEPS[step])
    resting = values_in(run(source, **options).report)
    monkeypatch.setattr(Checks, "_rest_until_next_sample", lambda _: None)
    assert resting[0].iterations and resting == values_in(run(source, **options).report)


def test_in_a_healthy_run_they_are_called_only_in_sampled_iterations(run, monkeypatch):
    called = []
    original = TermValues.before_backward

    def before_backward(check, backward):
        called.append(check.sampling.iteration)
        original(check, backward)

    monkeypatch.setattr(TermValues, "before_backward", before_backward)
    source = LOOP.format(step="clear(); backward(); first.step()").replace("body.parameters()", "[body.weight]")
    assert run(source).report.history.iterations == called
