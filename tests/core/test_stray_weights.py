"""Weights that a model uses and its `parameters()` leaves out are reported, and inputs that look alike are not."""

import pytest
from scripts import cell, source_at

PROGRAM = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(4, 4)
        {build}

    def forward(self, x):
        hidden = self.body(x)
        {use}

model = Net()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(4):
    loss = model(torch.randn(3, 4)).square().mean()
    optimizer.zero_grad(); loss.backward(); optimizer.step()
"""


@pytest.mark.parametrize(
    "build",
    ["self.gain = nn.Parameter(torch.ones(4).double()).float()", "self.gain = nn.Parameter(torch.ones(4))[None]"],
)
def test_a_parameter_behind_a_cast_or_a_view(run, build):
    outcome = run(PROGRAM.format(build=build, use="return hidden * self.gain"))
    finding = outcome.finding
    assert (finding.code, finding.severity, finding.parameters) == ("unowned-parameter", "warning", ["model.gain"])
    assert source_at(finding, "created") == build
    assert cell(outcome.report, "loss", "model.gain") == "waiting"


@pytest.mark.parametrize(
    ("build", "use", "created"),
    [
        ("self.gain = torch.ones(4, requires_grad=True)", "return hidden * self.gain", 0),
        ("", "return nn.Linear(4, 1)(hidden)", 1),
    ],
)
def test_what_may_be_meant_gets_a_note(run, build, use, created):
    (note,) = run(PROGRAM.format(build=build, use=use)).report.findings
    assert (note.code, note.severity) == ("unowned-parameter", "note")
    assert source_at(note, "created") == (build, use)[created]


@pytest.mark.parametrize(
    ("build", "use"),
    [
        (
            "self.points = torch.rand(3, 4, requires_grad=True)",
            "return torch.autograd.grad(self.body(self.points).tanh().sum(), self.points, create_graph=True)[0]",
        ),
        ("", "blur = nn.Linear(4, 4, bias=False); blur.weight.data = torch.eye(4); return blur(hidden)"),
        ("", "blur = nn.Linear(4, 4, bias=False); blur.weight = nn.Parameter(torch.eye(4)); return blur(hidden)"),
        ("self.gain = nn.Parameter(torch.ones(4))", "self.latest = self.gain.exp(); return hidden * self.latest"),
        ("", "self.state = torch.zeros(4, requires_grad=True); return hidden + self.state"),
    ],
    ids=["coordinates", "a kernel is written", "a kernel is assigned", "a value of a true parameter", "a state"],
)
def test_look_alikes_get_nothing(run, build, use):
    outcome = run(PROGRAM.format(build=build, use=use))
    assert (outcome.error, outcome.report.findings) == (None, [])


def test_a_replaced_layer_gives_one_finding_whatever_a_loop_has_left_in_its_variable(run):
    outcome = run("""
        model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(8):
            if step == 5:
                model[1] = nn.Linear(4, 1)
            optimizer.zero_grad(); model(torch.randn(3, 4)).sum().backward(); optimizer.step()
            for each in model.parameters():
                each.detach().norm()
    """)
    assert (outcome.codes, len(outcome.finding.parameters)) == (["unowned-parameter"], 2)


def test_a_layer_that_is_added_late_has_been_unowned_only_since_then(run):
    outcome = run("""
        model = nn.Sequential(nn.Linear(4, 4))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(8):
            if step == 5:
                model.append(nn.Linear(4, 1))
            optimizer.zero_grad(); model(torch.randn(3, 4)).sum().backward(); optimizer.step()
    """)
    assert outcome.finding.message.endswith("never changed in 3 iterations")


def test_a_model_that_is_rebuilt_has_lacked_gradient_only_since_then(run):
    outcome = run("""
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(8):
            if step == 5:
                model = nn.Linear(4, 1)
            optimizer.zero_grad(); model(torch.randn(3, 4)).sum().backward(); optimizer.step()
    """)
    assert outcome.finding.message.endswith("got no gradient in 3 iterations")
