"""Each program in tests/cases ends alike with and without the probe, and gets the report that its docstring states."""

import ast
import collections
import fnmatch
import re
from pathlib import Path

import pytest
import torch
from scripts import alarms, cell, run_file
from torch.optim.optimizer import register_optimizer_step_post_hook

CASES = Path(__file__).parent.parent / "cases"
MARKS = re.compile(r"\s*#(\s+@\w+)+\s*$")


def fields_of(text):
    fields = collections.defaultdict(list)
    for key, value in re.findall(r"^(\w+): (.+)$", ast.get_source_segment(text, ast.parse(text).body[0]), re.M):
        fields[key].append(value)
    return fields


def marked_lines(text):
    lines = collections.defaultdict(set)
    for number, line in enumerate(text.splitlines(), 1):
        for role in re.findall(r"@(\w+)", found[0]) if (found := MARKS.search(line)) else ():
            lines[role].add(number)
    return lines


def matches(pattern, names):
    return {name for name in names if fnmatch.fnmatchcase(name, pattern.strip().replace("[", "[[]"))}


def are_exactly(patterns, names):
    found = [matches(pattern, names) for pattern in patterns.split(",") if pattern.strip() != "nothing"]
    return all(found) and set().union(*found) == set(names)


def ending(path, options):
    stepped = {}
    hook = register_optimizer_step_post_hook(lambda optimizer, *_: stepped.update({id(optimizer): optimizer}))
    try:
        outcome = run_file(path, options)
    finally:
        hook.remove()
    weights = [p for optimizer in stepped.values() for group in optimizer.param_groups for p in group["params"]]
    weights = [getattr(weight, "_local_tensor", weight) for weight in weights]
    bits = [tensor.detach().cpu().double().numpy().tobytes() for tensor in (*weights, torch.get_rng_state())]
    return outcome, (type(outcome.error), str(outcome.error).partition("\n")[0], outcome.printed, bits)


def family(report, name):
    return {name}.union(*(family(report, t) for loss in report.losses if loss.name == name for t in loss.terms))


@pytest.mark.parametrize("path", sorted(CASES.rglob("*.py")), ids=lambda path: str(path.relative_to(CASES)))
def test_case(path, tmp_path):
    text = path.read_text()
    if "optim.Muon" in text and not hasattr(torch.optim, "Muon"):
        pytest.skip("this torch has no Muon")
    if "needs: SavedTensor.data" in text and not hasattr(torch._C._autograd.SavedTensor, "data"):
        pytest.skip("this torch hides a saved view that it refuses to unpack")
    if "needs: torch 2.13" in text and torch.__version__ < "2.13":
        pytest.skip("the program itself works only on a later torch")
    fields, script = fields_of(text), tmp_path / "train.py"
    script.write_text("\n".join(MARKS.sub("", line) for line in text.splitlines()))
    options = {key: ast.literal_eval(value) for key, value in (option.split("=") for option in fields["options"])}

    (_, plain), (outcome, probed) = ending(script, None), ending(script, options)

    assert probed == plain
    report, codes = outcome.report, fields["expect"][0].split(" | ")
    if codes == ["clean"] or ("clean" in codes and not alarms(report)):
        assert outcome.error is None
        assert alarms(report) == []
        assert any(loss.reaches for loss in report.losses) or ".backward(" not in text
    else:
        leading = [each for each in alarms(report)[: 1 if outcome.error else 2] if each in codes]
        assert leading, alarms(report)
        finding = next(finding for finding in report.findings if finding.code == leading[0])
        assert finding.help
        for role, lines in marked_lines(text).items():
            candidates = [site for site in finding.sites if role == "cause" and site.line in lines]
            site = next(iter(candidates or (site for site in finding.sites if site.role == role)))
            assert site.file == str(script)
            assert site.line in lines, role
        assert all(are_exactly(patterns, finding.parameters) for patterns in fields["parameters"])
        assert all(are_exactly(patterns, finding.losses) for patterns in fields["losses"])
        assert all(re.search(pattern, " ".join(finding.help)) for pattern in fields["help"])
        assert not any(re.search(pattern, " ".join(finding.help)) for pattern in fields["nohelp"])
        if outcome.error:
            assert outcome.error.__notes__ == [f"\n{finding}"]
    for name, patterns in (field.split(" -> ") for field in fields["reaches"]):
        assert any(are_exactly(patterns, loss.reaches) for loss in report.losses if matches(name, [loss.name])), name
    for name, pattern, states in (re.fullmatch(r"(.+), (\S+) = (.+)", field).groups() for field in fields["cell"]):
        parameters = matches(pattern, [parameter.name for parameter in report.parameters])
        losses = matches(name, [loss.name for loss in report.losses])
        allowed = set(states.replace("none", "-").split(" | "))
        assert any({cell(report, loss, each) for each in parameters} <= allowed for loss in losses), (name, pattern)
    for texts in fields["absent"]:
        assert [text for text in texts.split(", ") if text in str(report.to_dict())] == []
    for optimizer, names in (field.split(" <- ") for field in fields["applied"]):
        applied = {t for u in report.updates if u.optimizer == optimizer for terms in u.applied.values() for t in terms}
        families = [family(report, name.strip()) for name in names.split(",") if name.strip() != "nothing"]
        assert all(each & applied for each in families)
        assert applied <= set().union(*families)


def test_a_spoiled_view_gets_the_line_that_saved_it_on_any_torch(tmp_path):
    outcome = run_file(CASES / "errors" / "chunk_of_a_weight_then_a_step.py", {})
    assert any("F.linear(hidden, query_weight)" in site.source for site in outcome.finding.sites)
