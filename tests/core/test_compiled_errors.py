"""Torch's errors get their lines inside a compiled graph."""

import pytest
from compiled_programs import run_with
from scripts import edited, run_file, source_at

START = """
    body, head = nn.Linear(4, 4), nn.Linear(4, 4)
    optimizer = torch.optim.SGD([*body.parameters(), *head.parameters()], lr=0.1)
    x = torch.randn(3, 4)
"""

# Each with the code of its error, and the lines of some roles
PROGRAMS = {
    "a compiled helper writes to what the forward has saved": (
        """
    @compiled
    def centre(values):
        values.detach().sub_(0.5)

    scores = body(x).sigmoid()
    centre(scores)
    scores.sum().backward()
    """,
        "inplace-modified",
        {"saved": "scores = body(x).sigmoid()", "write": "values.detach().sub_(0.5)"},
    ),
    "a loss from a graph that has no backward": (
        """
    @compiled
    def overlap(scores):
        mask = (scores > 0).float()
        return 1 - mask.mean()

    overlap(body(x)).backward()
    """,
        "no-grad-path",
        {"cut": "mask = (scores > 0).float()"},
    ),
    "a loss that is a literal": (
        """
    @compiled
    def nothing(scores):
        return torch.tensor(0.0)

    nothing(body(x)).backward()
    """,
        "no-grad-path",
        {"cut": "return torch.tensor(0.0)"},
    ),
    "a state that is carried over": (
        """
    @compiled
    def advance(state):
        fresh = body(x)
        recalled = head(state)
        return (fresh + recalled).tanh()

    state = torch.zeros(3, 4)
    for _ in range(2):
        state = advance(state)
        state.sum().backward()
        optimizer.step()
    """,
        "graph-freed",
        {"link": "recalled = head(state)"},
    ),
    "a step that would spoil a retained graph too": (
        """
    @compiled
    def forward():
        return head(body(x))

    scores = forward()
    scores.sum().backward()
    optimizer.step()
    scores.mean().backward()
    """,
        "graph-freed",
        {"write": "optimizer.step()"},
    ),
    "a graph writes to a result that it has saved": (
        """
    @compiled
    def forward():
        hidden = body(x)
        hidden *= 2
        gate = hidden.sigmoid()
        gate[:, 0] = 0
        return head(gate)

    forward().sum().backward()
    """,
        "inplace-modified",
        {"saved": "gate = hidden.sigmoid()", "write": "gate[:, 0] = 0"},
    ),
    "a graph writes to an operand that it has saved": (
        """
    @compiled
    def forward():
        states = torch.zeros(2, 3, 4)
        for depth in range(2):
            output = head(states[depth] + body(x)) + body(states[depth])
            states[depth] = output
        return output

    forward().sum().backward()
    """,
        "inplace-modified",
        {"saved": "output = head(states[depth] + body(x)) + body(states[depth])", "write": "states[depth] = output"},
    ),
    "a layer in a graph writes in place": (
        """
    drop = nn.Dropout(0.5, inplace=True)

    @compiled
    def forward():
        gate = body(x).sigmoid()
        return head(drop(gate))

    forward().sum().backward()
    """,
        "inplace-modified",
        {"saved": "gate = body(x).sigmoid()", "write": "return head(drop(gate))"},
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_error_has_the_lines_that_it_has_uncompiled(name, tmp_path):
    program, code, lines = PROGRAMS[name]
    for backend in (None, "aot_eager"):
        outcome = run_with(backend, tmp_path, START + program)
        assert outcome.finding.code == code
        assert {role: source_at(outcome.finding, role) for role in lines} == lines
        assert code in outcome.error.__notes__[-1]


def test_the_repair_of_a_graph_that_spoils_itself_lets_it_compile(tmp_path):
    program, _, _ = PROGRAMS["a graph writes to a result that it has saved"]
    path = tmp_path / "train.py"
    outcome = run_with("aot_eager", tmp_path, START + program)
    assert type(outcome.error).__name__ == "BackendCompilerFailed"
    path.write_text(edited(path.read_text(), outcome.finding.edits[0]))
    repaired = run_file(path, {})
    assert (repaired.error, repaired.codes) == (None, [])


def test_a_nan_from_a_compiled_backward_is_laid_to_the_whole_graph(tmp_path):
    program = """
    @compiled
    def distance():
        return (0 * head(body(x))).sqrt().sum()

    distance().backward()
    optimizer.step()
    """
    finding = run_with("aot_eager", tmp_path, START + program).finding
    assert (finding.code, source_at(finding, "origin")) == ("nonfinite-gradient", "distance().backward()")
    assert "TORCHDYNAMO_DISABLE=1" in finding.help[0]
