"""Work that repeats itself under no_grad is not recorded in full, and the report is the same as if it were."""

import textwrap

import pytest
import torch
from scripts import cell, source_at

from autograd_probe import probe
from autograd_probe.capture.hooks.no_grad_calls import NoGradCalls
from autograd_probe.capture.tracking.repeats import Repeats

MODELS = """
class Cache:
    def __init__(self):
        self.keys = []

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.left, self.right = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x, side="both", cache=None):
        hidden = self.body(x).tanh()
        if cache is not None:
            cache.keys = [self.right(hidden)]
        if side == "both":
            return {"left": self.left(hidden), "right": self.right(hidden)}
        return getattr(self, side)(hidden)

net, head, x = Net(), nn.Linear(4, 1), torch.randn(3, 4)
optimizer = torch.optim.SGD([*net.parameters(), *head.parameters()], lr=0.01)
"""

# Each is the body of a loop under no_grad, and leaves a `value` that a loss then uses.
ROLLOUTS = {
    "one of two results": 'value = net(x)["left"]',
    "an argument chooses the head": 'value = net(x, "left" if index < 9 else "right")',
    "a cache among the arguments": 'cache = Cache(); net(x, "left", cache); value = cache.keys[0]',
    "its own result as the input": 'value = net(x if index == 0 else value, "left")',
    "another input at last": 'value = net(x if index < 9 else net.right(x), "left")',
    "a choice made of it": 'value = F.one_hot(net(x, "left").argmax(-1), 4).float()',
    "times zero at last": 'value = net(x, "left") * (1.0 if index < 9 else 0.0)',
    "copied over an earlier result": 'new = net(x, "left"); value = new if index < 5 else value.copy_(new)',
    "by way of a number": 'value = x * net(x, "left").mean().item()',
    "a part is frozen on the way": 'net.left.requires_grad_(index < 5); value = net(x, "left")',
}


def training(rollout, models=MODELS):
    return f"""{models}
for step in range(4):
    optimizer.zero_grad()
    with torch.no_grad():
        for index in range(10):
{textwrap.indent(rollout, " " * 12)}
    loss = head(value).square().mean()
    loss.backward()
    optimizer.step()
"""


@pytest.fixture
def shortcuts(monkeypatch):
    """Lists each call of a module or a function that takes a shortcut."""
    taken = []
    for owner, name in [(NoGradCalls, "_repeat"), (Repeats, "repeat")]:
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, run=original, by=owner: taken.append(by) or run(*args))
    return taken


@pytest.mark.parametrize("rollout", ROLLOUTS.values(), ids=ROLLOUTS)
def test_the_report_is_that_of_a_full_recording(run, monkeypatch, shortcuts, rollout):
    quick = run(training(rollout))
    assert NoGradCalls in shortcuts
    monkeypatch.setattr(NoGradCalls, "find", lambda *_: None)
    monkeypatch.setattr(Repeats, "signature_of", lambda *_: None)
    full = run(training(rollout))
    assert quick.error is full.error is None
    assert (quick.report.losses, quick.report.findings) == (full.report.losses, full.report.findings)
    assert torch.equal(quick.variables["loss"], full.variables["loss"])


def test_a_line_outside_any_module_is_repeated(run, shortcuts):
    outcome = run(training('value = net(x, "left").softmax(-1).log()'))
    assert shortcuts.count(Repeats) > 60
    assert cell(outcome.report, "loss", "net.left.weight") == "cut"
    assert cell(outcome.report, "loss", "net.right.weight") == "-"


KEEPER = """
class Keeper(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.table, self.tables = nn.Linear(4, 4), None, {{}}

    def forward(self, x, is_long):
        if is_long.item():
            {keep}
        return x + 1

keeper, head, x = Keeper(), nn.Linear(4, 1), torch.randn(3, 4)
optimizer = torch.optim.SGD([*keeper.parameters(), *head.parameters()], lr=0.01)
"""


@pytest.mark.parametrize(
    ("keep", "fetch"),
    [
        ("self.table = self.layer(x)", "keeper.table"),
        ("self.table = self.layer(x), x.cos()", "keeper.table[0]"),
        ("self.tables[3] = self.layer(x)", "keeper.tables[3]"),
        ('self.register_buffer("kept", self.layer(x))', "keeper.kept"),
    ],
)
@pytest.mark.parametrize("call", [0, 7])
def test_a_tensor_that_a_module_keeps_has_its_cut(run, keep, fetch, call):
    rollout = f"keeper(x, torch.tensor(step == 0 and index == {call}))\nif index == 9: value = {fetch}"
    outcome = run(training(rollout, KEEPER.format(keep=keep)))
    assert cell(outcome.report, "loss", "keeper.layer.weight") == "cut"
    assert source_at(outcome.finding, "cut") == "with torch.no_grad():"


def test_a_write_has_its_line_while_a_graph_is_alive(run):
    outcome = run("""
        class Scale(nn.Module):
            def __init__(self):
                super().__init__()
                self.weight = nn.Parameter(torch.ones(4))

            def forward(self, x, is_last):
                if is_last.item():
                    x.mul_(2)
                return x * self.weight

        scale, other, x = Scale(), nn.Linear(4, 1), torch.randn(4)
        waiting = scale(x, torch.tensor(False)).sum()
        other(x).backward()
        with torch.no_grad():
            for index in range(10):
                scale(x, torch.tensor(index == 9))
        waiting.backward()
    """)
    assert source_at(outcome.finding, "write") == "x.mul_(2)"


def test_recording_goes_on_after_a_skipped_call_has_raised(shortcuts):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4))
    with probe(log=None) as block:
        with torch.no_grad(), pytest.raises(RuntimeError, match="shapes"):
            for width in [4] * 6 + [5]:
                model(torch.ones(width))
        assert NoGradCalls in shortcuts
        gate = model(torch.ones(4)).sigmoid()
        gate *= 2
        with pytest.raises(RuntimeError, match="inplace"):
            gate.sum().backward()
    assert source_at(block.report.findings[0], "write") == "gate *= 2"
