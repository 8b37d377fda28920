"""A line is a cut only if gradient would flow without it, and the line that is blamed is the one to change."""

import textwrap

import pytest
from scripts import PRELUDE, cell, edited, run_source, source_at

SETUP = """
import collections, dataclasses, math, numpy as np
net, other = nn.Linear(4, 3), nn.Linear(4, 3)
optimizer = torch.optim.SGD([*net.parameters(), *other.parameters()], lr=0.1)
x, later_x, rewards, labels = torch.randn(6, 4), torch.randn(6, 4), torch.randn(6, 3), torch.randint(3, (6,))
"""


@pytest.fixture
def run(tmp_path):
    return lambda source, name="train.py": run_source(tmp_path / name, source, {})


def training(body, before=""):
    step = textwrap.dedent(body).strip("\n") + "\nloss.backward()\noptimizer.step()\noptimizer.zero_grad()\n"
    return f"{SETUP}{textwrap.dedent(before)}\nfor step in range(3):\n{textwrap.indent(step, '    ')}"


def cut_lines(finding):
    return [site.source.strip() for site in finding.sites if site.role == "cut"]


def after_edit(source, edit):
    return edited(PRELUDE + source, edit).removeprefix(PRELUDE)


# In each, `side` trains `other` and `loss` trains `net`. The question is what `loss` has to do with `other`.
SIDE = "side = other(x).square().mean()\n"
WEIGHTED = "\nloss = (net(x) * weights).mean()"
NO_CUTS = {
    "dict of lists": "log['side'].append(side.item()); log['w'].append(1.0)\nweights = torch.tensor(log['w'][-1])",
    "get and setdefault": "log.setdefault('side', []).append(side.item())\nweights = torch.tensor(log.get('w', 1.0))",
    "dict literal": "stats = {'side': side.item(), 'w': 2.0}\nweights = torch.tensor(stats['w'])",
    "update": "log.update(side=side.item(), w=2.0)\nweights = torch.tensor(log['w'])",
    "keys in a loop": (
        "for key, value in {'side': side.item(), 'w': 2.0}.items():\n    log[key].append(value)\n"
        "weights = torch.tensor(log['w'][-1])"
    ),
    "record": "stats = Stats(side=side.item(), w=2.0)\nweights = torch.tensor(stats.w)",
    "rows": "rows.append((2.0, side.item()))\nweights = torch.tensor([w for w, _ in rows]).mean()",
    "columns": "rows.append((2.0, side.item()))\nws, sides = zip(*rows)\nweights = torch.tensor(ws).mean()",
    "returned dict": "weights = torch.tensor(summarise(side)['w'])",
    "length": "rows.append(side.item())\nweights = torch.tensor(1 / len(rows))",
    "condition": "weights = torch.tensor(1.0 if side.item() > 0.1 else 0.5)",
    "python index": "weights = rewards[other(x)[0].argmax().item()]",
    "detached indices": "weights = rewards[other(x).detach().argmax(1)]",
    "indices": "weights = rewards.gather(1, other(x).argsort(1))",
    "detached mask": "weights = (other(x).detach() > 0).float()",
    "mask without grad": "with torch.no_grad():\n    weights = (other(x) > 0).float()",
    "where": "weights = torch.where(other(x) > 0, rewards, 0.0)",
    "only its type": "weights = rewards.double().type_as(other(x))",
    "after its backward": "side.backward(retain_graph=True)\nweights = torch.tensor(1 / side.item())",
}
CUTS = {
    "same key": "log['side'].append(side.item())\nweights = torch.tensor(log['side'][-1])",
    "all values": "log['side'] = side.item()\nweights = torch.tensor(sum(log.values()))",
    "record": "stats = Stats(side=side.item(), w=2.0)\nweights = torch.tensor(stats.side)",
    "rows": "rows.append((2.0, side.item()))\nweights = torch.tensor([s for _, s in rows]).mean()",
    "returned dict": "weights = torch.tensor(summarise(side)['side'])",
    "looked up": "key = 'side'\nlog['side'].append(side.item())\nweights = torch.tensor(log.get(key)[-1])",
    "detach": "weights = other(x).detach()",
    "indexed values": "weights = other(x).detach()[labels]",
}
HELPERS = """
log, rows = collections.defaultdict(list), []
Stats = dataclasses.make_dataclass("Stats", ["side", "w"])
def summarise(value):
    return {"side": value.item(), "w": 2.0}
"""


@pytest.mark.parametrize("name", NO_CUTS)
def test_a_line_without_which_no_gradient_would_flow_is_no_cut(run, name):
    outcome = run(training(SIDE + NO_CUTS[name] + WEIGHTED + "\nside.backward()", HELPERS))
    assert (outcome.error, outcome.codes) == (None, [])
    assert cell(outcome.report, "loss", "other.weight") == "-"
    assert not any(edge.cut for edge in outcome.report.edges)


@pytest.mark.parametrize("name", CUTS)
def test_a_line_without_which_gradient_would_flow_is_one(run, name):
    outcome = run(training(SIDE + CUTS[name] + WEIGHTED + "\nside.backward()", HELPERS))
    assert (outcome.error, outcome.codes) == (None, [])
    assert cell(outcome.report, "loss", "other.weight") == "cut"


# The source doesn't show that `ranked` gives indices. Only the type of the tensor that is made from them does.
MATCHER = """
def ranked(cost):
    return np.lexsort(np.asarray(cost).T)[:3]
@torch.no_grad()
def match(cost):
    return {}
def pick(values, rows):
    return values[rows]
"""
INDICES = [
    "torch.as_tensor(ranked(cost.exp()), dtype=torch.int64)",
    "torch.tensor(ranked(cost.exp()).tolist())",
    "torch.from_numpy(ranked(cost.exp()))",
]
MATCHED = "scores, guess = other(x), net(x)\nrows = match(scores + guess)\nrank = scores[rows].square().mean()\n"


@pytest.mark.parametrize(
    ("indices", "fit"),
    [
        *((indices, "(guess[rows] - rewards[rows]).abs().mean()") for indices in INDICES),
        *((indices, "F.cross_entropy(pick(guess, rows), pick(labels, rows))") for indices in INDICES),
        (INDICES[0], "F.cross_entropy(pick(guess, rows), pick(labels, rows), rewards[0].abs())"),
        (INDICES[1], "(pick(guess, rows) - rewards[:3]).abs().mean()"),
        ("torch.as_tensor(cost.sum(1).sigmoid(), dtype=torch.int64)", "(guess[:, 0] * rows).mean()"),
    ],
)
def test_a_matcher_that_gives_only_indices_is_no_cut(run, indices, fit):
    outcome = run(training(f"{MATCHED}fit = {fit}\nloss = rank + fit", MATCHER.format(indices)))
    assert (outcome.error, outcome.codes) == (None, [])
    assert cell(outcome.report, "fit", "other.weight") == "-"


@pytest.mark.parametrize("indices", INDICES)
@pytest.mark.parametrize("total", ["rank + fit + 2 * size", "size + (rank + fit)", "sum([rank, fit, size])"])
def test_a_number_that_a_matcher_indexed_is_a_dead_term_and_only_its_item_is_blamed(run, indices, total):
    size = "size = guess[rows].square().sum().item()"
    outcome = run(training(f"{MATCHED}fit = guess[rows].abs().mean()\n{size}\nloss = {total}", MATCHER.format(indices)))
    assert outcome.codes == ["dead-loss"]
    assert cut_lines(outcome.finding) == [size]
    assert cell(outcome.report, "size", "net.weight") == "cut"
    assert cell(outcome.report, "size", "other.weight") == "-"


@pytest.mark.parametrize("indices", INDICES)
@pytest.mark.parametrize("total", ["rank + fit + 0.5", "rank + fit * fit.item() + [0.5, 1.5][int(rows[0]) % 2]"])
def test_a_constant_beside_matched_terms_is_no_dead_term(run, indices, total):
    outcome = run(training(f"{MATCHED}fit = guess[rows].abs().mean()\nloss = {total}", MATCHER.format(indices)))
    assert (outcome.error, outcome.codes) == (None, [])


def test_values_that_come_back_from_numpy_beside_indices_are_still_cut(run):
    body = """
        cost = other(x).detach().numpy()
        rows = torch.as_tensor(np.lexsort(cost.T))
        loss = (net(x)[rows] * torch.from_numpy(cost)).mean()"""
    assert cell(run(training(body)).report, "loss", "other.weight") == "cut"


def test_a_logger_that_hands_out_the_batches_does_not_put_its_numbers_into_them(run):
    source = """
class Logger(dict):
    def progress(self, batches):
        yield from batches
logger = Logger()
for batch, wanted in logger.progress([(torch.randn(6, 4), torch.randn(6, 3)) for _ in range(3)]):
    fit = (net(batch) - 0.5 * wanted).square().mean()
    side = other(batch).square().mean()
    loss = fit + side
    logger.update(loss=loss.item())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""
    report = run(SETUP + source).report
    assert (cell(report, "fit", "other.weight"), cell(report, "side", "net.weight")) == ("-", "-")


def test_a_teachers_class_labels_are_no_cut(run):
    body = "with torch.no_grad():\n    guess = other(x).argmax(1)\nloss = F.cross_entropy(net(x), guess)"
    assert cell(run(training(body)).report, "loss", "other.weight") == "-"


def test_a_cut_hides_only_what_gradient_would_reach_without_it(run):
    body = "picked = net(x)[other(x).argmax(1)]\nloss = picked.detach().mean()"
    assert run(training(body)).finding.parameters == ["net.weight", "net.bias"]


def test_a_choice_still_explains_why_a_parameter_is_unreached(run):
    outcome = run(training("chosen = other(x).detach().argmax(1)\nloss = net(x)[chosen].mean()"))
    assert outcome.codes == ["unreached-parameter"]
    assert outcome.finding.sites[0].label == "has no gradient, and ends the path from other"


# Each has one line that must change, which ends in a comment, beside others that are right.
ONE_TO_BLAME = {
    "input before target": """
        wanted = rewards + net(later_x).detach()
        with torch.no_grad():  # this
            got = net(x)
        loss = nn.MSELoss()(got, wanted)""",
    "target without grad": """
        with torch.no_grad():
            wanted = net(later_x).softmax(1)
        got = net(x).data  # this
        loss = F.kl_div(target=wanted, input=got.log_softmax(1), reduction="batchmean")""",
    "teacher that no optimizer owns": """
        wanted = copy.deepcopy(net)(x).detach()
        with torch.no_grad():  # this
            got = net(x)
        loss = F.mse_loss(wanted, got)""",
    "last cut of a path": """
        wanted = other(later_x).detach()
        error = (net(x) - wanted).square().mean()
        with torch.no_grad():  # this
            loss = error * 2""",
    "block around a cut value": """
        wanted = other(later_x).detach()
        with torch.no_grad():  # this
            loss = (wanted - net(x)).square().mean()""",
    "routing": """
        chosen = other(x).detach().topk(2, dim=1).indices
        with torch.no_grad():  # this
            scores = net(x)
        loss = scores.gather(1, chosen).mean()""",
    "number added to zeros": """
        loss = torch.zeros(())
        part = net(x).mean().item()  # this
        loss = loss + 0.5 * part""",
    "number added to a literal": """
        loss = torch.tensor(0.0)
        for row in net(x):
            loss += row.sum().item()  # this""",
    "numbers assigned to a vector": """
        parts = torch.zeros(2)
        for i in range(2):
            parts[i] = net(x)[i].sum().item()  # this
        loss = parts.sum()""",
}


@pytest.mark.parametrize("name", ONE_TO_BLAME)
def test_the_line_to_change_is_blamed_and_its_edit_gives_the_loss_a_history(run, name):
    source = training(ONE_TO_BLAME[name])
    finding = run(source).finding
    (line,) = cut_lines(finding)
    assert (finding.code, finding.grade, line.endswith("# this")) == ("no-grad-path", "seen", True)
    (edit,) = finding.edits
    assert run(after_edit(source, edit)).error is None


@pytest.mark.parametrize("difference", ["got - wanted", "wanted - got"])
def test_where_a_run_cannot_tell_both_are_named_and_a_bootstrap_target_comes_second(run, difference):
    body = f"""
        wanted = rewards + 0.9 * net(later_x).detach()
        with torch.no_grad():
            got = net(x)
        loss = ({difference}).square().mean()"""
    finding = run(training(body)).finding
    assert cut_lines(finding) == ["with torch.no_grad():", "wanted = rewards + 0.9 * net(later_x).detach()"]
    assert finding.grade == "probable"
    assert [(edit.title.startswith("if gradient is meant"), edit.safe) for edit in finding.edits] == [(True, False)] * 2


def test_a_dead_term_is_blamed_on_its_input(run):
    body = """
        wanted = other(later_x).detach()
        got = other(x).detach()
        value_loss = F.mse_loss(got, wanted)
        policy_loss = (net(x) * (rewards - other(x).data)).mean()
        loss = policy_loss + value_loss"""
    outcome = run(training(body))
    assert outcome.codes == ["dead-loss"]
    assert cut_lines(outcome.finding) == ["got = other(x).detach()"]


def test_the_zeros_of_a_sum_are_not_blamed_when_the_numbers_cannot_be_traced(run):
    meter = """
        class Meter:
            def note(self, value):
                self.last = value.item()
        meter = Meter()"""
    finding = run(training("meter.note(net(x).mean())\nloss = torch.zeros(())\nloss += meter.last", meter)).finding
    assert (cut_lines(finding), finding.grade) == (["loss += meter.last"], "probable")


def test_a_zero_to_which_nothing_was_added_is_blamed(run):
    finding = run(training("loss = torch.zeros(())\nfor row in net(x)[:0]:\n    loss += row.sum()")).finding
    assert cut_lines(finding) == ["loss = torch.zeros(())"]


ACTOR_CRITIC = """
    values = other(x)
    advantage = rewards - values.detach()
    value_loss = {}
    loss = (net(x) * advantage).mean()"""


@pytest.mark.parametrize(
    ("value_loss", "grade"),
    [
        ("F.smooth_l1_loss(values, rewards)", "seen"),
        ("0.5 * nn.MSELoss()(values, rewards)", "seen"),
        ("0.5 * (values - rewards).pow(2).mean()", "probable"),
        ("torch.mean((rewards - values) ** 2)", "probable"),
    ],
)
def test_a_loss_that_was_never_used_comes_before_any_cut(run, value_loss, grade):
    source = training(ACTOR_CRITIC.format(value_loss))
    finding = run(source).finding
    assert (finding.code, finding.grade, finding.losses) == ("unreached-parameter", grade, ["value_loss"])
    assert finding.sites[0].source.strip() == f"value_loss = {value_loss}"
    (edit,) = finding.edits
    repaired = run(after_edit(source, edit))
    assert (repaired.error, repaired.codes) == (None, [])


def test_a_statistic_is_not_taken_for_a_forgotten_loss(run):
    finding = run(training(ACTOR_CRITIC.format("values.mean()"))).finding
    assert (finding.sites[0].role, finding.losses) == ("cut", [])


def test_a_loss_that_went_into_the_cut_was_not_forgotten(run):
    body = "errors = F.mse_loss(other(x), rewards, reduction='none')\nweights = errors.detach()" + WEIGHTED
    assert run(training(body)).finding.sites[0].source.strip() == "weights = errors.detach()"


def test_a_forgotten_loss_with_an_optimizer_of_its_own_is_not_mixed_into_the_other_step(run):
    before = "optimizer = torch.optim.SGD(net.parameters(), 0.1); critic_opt = torch.optim.SGD(other.parameters(), 0.1)"
    outcome = run(training(ACTOR_CRITIC.format("F.mse_loss(values, rewards)") + "\n    critic_opt.step()", before))
    finding = next(finding for finding in outcome.report.findings if finding.code == "unreached-parameter")
    assert (finding.help, finding.edits) == (["call backward() on value_loss before critic_opt.step()"], [])


@pytest.mark.parametrize(
    "body",
    [
        "loss = torch.tensor(net(x).mean().detach().cpu().item(), device='cpu')",
        "error = net(x).mean().detach()\nloss = torch.tensor(float(error) + 1) * 2",
        "parts = [row.sum().item() for row in net(x)]\nloss = torch.tensor(parts).mean()",
        "loss = torch.tensor(math.sqrt(net(x).square().mean()))",
        "a, b = net(x).sum(1)[:2]\nloss = torch.tensor([[a, b], [b, a]]).sum()",
        "scores = net(x)\nscores.detach_()\nloss = scores.mean()",
        "@torch.no_grad()\ndef predict():\n    return net(x)\nloss = predict().mean()",
    ],
)
def test_an_edit_undoes_every_line_that_would_cut_the_value_again(run, body):
    source = training(body)
    (edit,) = run(source).finding.edits
    repaired = run(after_edit(source, edit))
    assert repaired.error is None
    assert "net.weight" in repaired.report.losses[0].reaches


@pytest.mark.parametrize(
    "body",
    [
        "scores = net(x).detach()\nloss = torch.tensor(scores.numpy().mean())",
        "parts = [row.sum().item() for row in net(x)]\nloss = torch.tensor(np.mean(parts))",
        "loss = torch.tensor(net(x).tolist()).mean()",
        "loss = torch.full((), net(x).mean().item())",
        "with torch.no_grad():\n    wanted = other(x)\n    got = net(x)\nloss = F.mse_loss(got, wanted)",
    ],
)
def test_there_is_no_edit_where_it_would_fail_or_do_harm(run, body):
    finding = run(training(body)).finding
    assert (finding.code, finding.edits) == ("no-grad-path", [])
    assert finding.parameters
    assert "\n" not in finding.help[0]


@pytest.mark.parametrize("name", ["my_checkpoint.py", "checkpoint.py", "_tensor_str.py"])
def test_a_scripts_name_changes_no_finding(run, name):
    body = "size = other(x).square().mean().detach()\nfit = net(x).square().mean()\nloss = fit + size"
    outcome = run(training(body), name)
    assert outcome.codes == ["dead-loss"]
    assert source_at(outcome.finding, "cut") == "size = other(x).square().mean().detach()"


@pytest.mark.parametrize(
    ("loss", "state"),
    [
        ("(gain * net(x)).mean()", "cut"),
        ("net(x).mean() / (1 + gain)", "cut"),
        ("net(x).mean(); loss *= gain", "cut"),
        ("net(x).mean() * (0.5 if gain > 1 else 2.0)", "-"),
        ("net(x).mean() * rate", "-"),
    ],
)
def test_a_number_from_a_tensor_is_a_cut_as_a_factor(run, loss, state):
    outcome = run(training(f"{SIDE}gain, rate = side.item(), 0.5\nloss = {loss}\nside.backward()"))
    assert (outcome.error, outcome.codes) == (None, [])
    assert cell(outcome.report, "loss", "other.weight") == state


@pytest.mark.parametrize(("source", "state"), [("kept", "cut"), ("kept * 2", "cut"), ("torch.ones(3)", None)])
def test_a_copy_keeps_its_targets_cut_only_if_the_target_is_also_its_source(run, source, state):
    outcome = run(f"""
        model = nn.Linear(3, 3)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        output = model(torch.ones(3))
        kept = output.detach().clone()
        kept.copy_({source})
        penalty = kept.square().sum()
        (output.sum() + penalty).backward()
        optimizer.step()
    """)
    states = [fate.state for loss in outcome.report.losses if loss.name == "penalty" for fate in loss.fates]
    assert states == ([state] if state else [])
