"""`autograd-probe diff` on the reports of real runs."""

import json
import math
import sys
from pathlib import Path

import pytest
from sample_reports import AWKWARD, named_everywhere, three_heads

from autograd_probe import load
from autograd_probe.cli import main
from autograd_probe.cli.diff.readings import lasting_changes

FORMAT_1 = Path(__file__).parents[1] / "jobs" / "format_1.json"  # saved by the first release

TWO_HEADS = """
    trunk = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 16))
    heads = nn.ModuleDict({"box": nn.Linear(16, 4), "mask": nn.Linear(16, 4)})
    optimizer = torch.optim.SGD([*trunk.parameters(), *heads.parameters()], lr=0.01)
    for step in range(6):
        features = trunk(torch.randn(32, 4))
        box_loss = heads["box"](features).square().mean()
        mask_loss = heads["mask"](features).abs().mean()
        total = box_loss + mask_loss
        optimizer.zero_grad()
        total.backward()
        optimizer.step()
"""

# Two losses and two terms share their names, on neighbouring lines, and so do two optimizers. It has a warning.
NAMESAKES = """
    first, second, spare = nn.Linear(4, 1), nn.Linear(4, 1), nn.Linear(4, 1)
    def fit(net, *others):
        step = torch.optim.SGD([*net.parameters(), *others], lr=0.01).step
        return lambda loss: (net.zero_grad(), loss.backward(), step())
    fit_first, fit_second = fit(first), fit(second, *spare.parameters())
    for step in range(3):
        x = torch.randn(8, 4)
        loss = first(x).square().mean(); fit_first(loss)
        loss = second(x).abs().mean(); fit_second(loss)
        size = first.weight.norm(); fit_first(size + first.bias.sum())
        size = second.weight.norm(); fit_second(size + second.bias.sum())
"""

ROUTED = """
    model = nn.ModuleDict({"router": nn.Linear(4, 12), "experts": nn.ModuleList(nn.Linear(4, 4) for _ in range(12))})
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(3):
        x = torch.randn(2, 4)
        weights, chosen = model.router(x).softmax(-1).max(-1)
        outputs = torch.stack([model.experts[index](row) for index, row in zip(chosen.tolist(), x)])
        loss = (outputs * weights[:, None]).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
"""

CONVERGING = """
    model, x = nn.Linear(4, 1), torch.randn(8, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    steps = 200
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, 10 * (step + 1) / steps))
    for step in range(steps):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
        schedule.step()
"""


@pytest.fixture
def diff(monkeypatch, capsys, tmp_path):
    """Returns the exit status and all that was printed, on one line."""
    monkeypatch.chdir(tmp_path)

    def call(before="a.json", after="b.json"):
        monkeypatch.setattr(sys, "argv", ["autograd-probe", "diff", str(before), str(after)])
        try:
            status = main()
        except SystemExit as refusal:
            status = refusal.code
        return status, " ".join("".join(capsys.readouterr()).split())

    return call


@pytest.fixture
def compare(run, diff):
    def call(before, after, **options):
        assert before != after
        run(before, **options).report.save("a.json")
        run(after, **options).report.save("b.json")
        return diff()

    return call


def seeded(source, seed):
    return f"\n    torch.manual_seed({seed}){source}"


@pytest.mark.parametrize(
    ("old", "new", "sentence"),
    [
        ('"mask"](features)', '"mask"](features.detach())', "mask_loss on trunk: applied -> cut at train.py:8"),
        ("box_loss + mask_loss", "box_loss - mask_loss", "mask_loss in total: added -> subtracted"),
        ("+ mask_loss", "+ mask_loss + features.mean()", "losses new: features, reaching trunk"),
        ("optimizer.zero_grad()", "pass", "findings new: warning[stale-gradient]"),
        ("    for", "    trunk[0].requires_grad_(False)\n    for", "trunk.0 (80 elements): trainable -> frozen"),
        ('"box": nn.Linear(16, 4)', '"box": nn.Linear(16, 5)', "heads.box.weight: [4, 16] -> [5, 16]"),
        ("nn.Linear(16, 16)", "nn.Sequential(nn.Linear(16, 16))", "new: trunk.2.0 (272 elements) gone: trunk.2.weight"),
        ("*heads.parameters()", "*heads.box.parameters()", "optimizer no longer owns heads.mask"),
        ("optim.SGD", "optim.Adagrad", "optimizer: SGD -> Adagrad"),
        ("lr=0.01", "lr=0.0001", "update / weight shrank on trunk, heads"),
        ("box_loss + mask_loss", "box_loss + 0.01 * mask_loss", "gradient norm shrank on heads.mask ("),
        ("randn(32, 4)", "randn(32, 4) / (step < 5)", "gradient norm became NaN or infinite on trunk, heads"),
    ],
)
def test_a_change_is_named(compare, old, new, sentence):
    status, text = compare(TWO_HEADS, TWO_HEADS.replace(old, new))
    assert status == 1 and sentence in text


def test_a_cut_is_told_once_and_not_again_for_the_sum(compare):
    cut = TWO_HEADS.replace("torch.randn(32, 4))", "torch.randn(32, 4)).detach()")
    _, text = compare(TWO_HEADS, cut)
    assert "box_loss, mask_loss on trunk: applied -> cut at train.py:6" in text and "total on" not in text


def test_a_terms_own_gradient_is_compared_if_it_was_measured(compare):
    _, text = compare(TWO_HEADS, TWO_HEADS.replace("+ mask_loss", "+ 0.01 * mask_loss"), measure=True)
    assert "gradient norm of mask_loss shrank on trunk, heads.mask" in text and "of box_loss" not in text


def test_an_optimizer_that_steps_more_rarely_differs(compare):
    source = """
        maker, critic = nn.Linear(4, 1), nn.Linear(4, 1)
        opt_maker, opt_critic = torch.optim.SGD(maker.parameters(), 0.01), torch.optim.SGD(critic.parameters(), 0.01)
        for step in range(20):
            critic(torch.ones(4)).sum().backward(), opt_critic.step(), opt_critic.zero_grad()
            if step % 1 == 0:
                maker(torch.ones(4)).sum().backward(), opt_maker.step(), opt_maker.zero_grad()
    """
    rarely = source.replace("% 1", "% 5")
    assert "opt_maker: 20 steps in 20 iterations -> 4 steps in 20 iterations" in compare(source, rarely)[1]
    assert compare(rarely, rarely.replace("20", "6"))[0] == 0


@pytest.mark.parametrize("lines", [1, 2, 30])  # by one, a name such as loss@10 passes to the other loss
def test_lines_that_only_moved_are_no_difference(compare, lines):
    status, text = compare(NAMESAKES, "\n" * lines + NAMESAKES, measure=True)
    report = load("a.json")
    assert {"loss@9", "loss@10", "size@11", "size@12"} <= {loss.name for loss in report.losses} and report.findings
    assert all("@" in update.optimizer for update in report.updates)
    assert status == 0 and "not counted" not in text


def test_a_change_is_found_among_lines_that_moved(compare):
    changed = "\n" + NAMESAKES.replace("second(x).abs()", "(second(x) + spare(x)).abs()")
    _, text = compare(NAMESAKES, changed)
    assert "loss@11 on spare: no part in it -> applied" in text and "gone: warning[unreached-parameter]" in text


def test_an_error_is_the_same_when_it_has_moved_and_not_when_its_cause_is_another(compare):
    spoiled = TWO_HEADS.replace("        total =", "        features.mul_(2)\n        total =")
    assert compare(spoiled, "\n\n" + spoiled)[0] == 0
    _, text = compare(spoiled, spoiled.replace("mul_", "add_"))
    assert "new: error[inplace-modified]: `features.add_(2)`" in text and "gone: error[inplace-modified]" in text
    assert "b.json had an error" in compare(TWO_HEADS, spoiled)[1]


def test_new_names_are_told_and_not_counted(compare):
    renamed = TWO_HEADS.replace("trunk", "body").replace("optimizer", "opt").replace("box_loss", "corner_loss")
    status, text = compare(TWO_HEADS, renamed)
    assert status == 0
    assert "box_loss is now named corner_loss trunk is now named body optimizer is now named opt" in text


@pytest.mark.parametrize(
    ("source", "length", "other_length"),
    [(TWO_HEADS, "range(6)", "range(40)"), (ROUTED, "range(3)", "range(5)"), (CONVERGING, "= 200", "= 10")],
    ids=["plain", "idle experts", "converging after a warm-up"],
)
def test_other_seeds_and_lengths_are_no_difference(compare, source, length, other_length):
    for seed, other in enumerate([source, source, source.replace(length, other_length)], 1):
        status, text = compare(seeded(source, 0), seeded(other, seed))
        assert status == 0, text


def test_a_note_is_told_and_not_counted(compare):
    status, text = compare(
        TWO_HEADS, TWO_HEADS + "        spare_loss = F.mse_loss(trunk(torch.ones(4)), torch.ones(16))\n"
    )
    assert status == 0 and "not counted new: note[unused-loss]" in text


def test_it_says_when_the_shorter_run_ended_before_a_change(compare):
    late = TWO_HEADS.replace("total.backward()", "(box_loss if step < 8 else total).backward()")
    status, text = compare(late, late.replace("range(6)", "range(12)"))
    assert status == 1 and "a.json had ended by iteration 8" in text


@pytest.mark.parametrize(
    ("old", "new", "changes"),
    [
        ([1, 1, 1, 1, 1], [1, 1, 20, 20, 20], [("grew", 2)]),
        ([1, 1, 1, 1, 1], [1, 1, 10, 10, 10], []),
        ([1, 1, 1, 1, 1], [1, 99, 99, 1, 1], []),  # too short
        ([1, 1, 1, 1, 1], [1, 1, 0, 0, 0], [("shrank", 2)]),
        ([1, 1, 1, 1, 1], [1, 1, 1, 1, math.nan], [("became NaN or infinite", 4)]),
        ([1, 1e-2, 1e-3, 1e-4], [1, 1e-4, 1e-6, 1e-8], []),  # both converge
        ([1, 1, 1, 1, 1], [1, 1e-2, 1e-3, 1e-4, 1e-5], [("shrank", 1)]),  # only one does
        ([1, 1, 1], [0.01, 0.02, 0.03, 1], []),  # a slower warm-up
        ([1], [20], [("grew", 0)]),
    ],
)
def test_which_changes_of_a_norm_count(old, new, changes):
    found = lasting_changes(dict(enumerate(old)), dict(enumerate(new)))
    assert [(change.words, change.iteration) for change in found] == changes


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_report_that_an_editor_saved_again_is_the_same(run, diff, encoding):
    run(NAMESAKES, measure=True).report.save("a.json")
    text = json.dumps(json.loads(Path("a.json").read_text()), indent=4, sort_keys=True)
    Path("b.json").write_text(text, encoding=encoding, newline="\r\n")
    assert diff() == (0, diff("a.json", "a.json")[1].replace("-> a.json", "-> b.json"))


def test_a_report_of_the_first_release_is_compared(diff):
    report = load(FORMAT_1)
    report.save("b.json")
    assert diff(FORMAT_1)[0] == 0
    report.findings = []
    term = next(loss for loss in report.losses if loss.norms and not loss.terms)
    term.norms = {name: 100 * norm for name, norm in term.norms.items()}
    report.save("b.json")
    status, text = diff(FORMAT_1)
    assert status == 1 and "gone: error[inplace-modified]" in text and f"gradient norm of {term.name} grew" in text


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "No such file"),
        ("", "the file is empty"),
        ("{", "cut off or damaged"),
        ("<!doctype html>", "not JSON"),
        ('{"format": 2, "findings": []}', "format 2 is newer"),
    ],
)
def test_a_bad_file_is_refused_on_either_side(diff, content, cause):
    if content is not None:
        Path("bad.json").write_text(content)
    for status, text in (diff("bad.json", FORMAT_1), diff(FORMAT_1, "bad.json")):
        assert status == 2 and f"bad.json: {cause}" in text


def test_control_characters_in_names_are_spelled_out(diff):
    three_heads().save("a.json")
    report = named_everywhere("".join(AWKWARD) + "\x1b[2J")
    report.findings[0].severity, report.losses[1].fates[0].state = "error", "cut"
    report.save("b.json")
    status, text = diff()
    assert status == 1 and "\x1b" not in text and "\\x1b[2J" in text, text
