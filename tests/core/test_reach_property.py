"""Random programs with several losses: what the report says of each term is what a real backward of it does."""

import random

import pytest
import torch
from scripts import loss_named, run_source

WAYS = [
    "{module}({x})",
    "{module}({x})",
    "{module}({x}.detach())",
    "{module}({x}) + {y}",
    "{module}({x} * {y}.detach())",
    "checkpoint({module}, {x}, use_reentrant=False)",
    "checkpoint({module}, {x}, use_reentrant=REENTRANT)",
    "without_grad({module}, {x})",
]


def program(seed):
    choose = random.Random(seed)
    lines = ["", "from torch.utils.checkpoint import checkpoint", "without_grad = torch.no_grad()(lambda m, x: m(x))"]
    modules = [f"block_{letter}" for letter in "abcde"]
    for module in modules:
        lines.append(f"{module} = nn.Sequential(nn.Linear(3, 3), nn.Tanh()).double()")
        if choose.random() < 0.25:
            lines.append(choose.choice([f"{module}.requires_grad_(False)", f"{module}[0].bias.requires_grad = False"]))
    lines += ["stem = nn.Linear(3, 3).double()", "h0 = stem(torch.randn(4, 3).double())"]
    for index in range(1, 7):
        x, y = (f"h{choose.randrange(index)}" for _ in "xy")
        lines.append(f"h{index} = " + choose.choice(WAYS).format(module=choose.choice(modules), x=x, y=y))
    terms = [f"{name}_loss" for name in ("first", "second", "third")[: choose.randint(2, 3)]]
    for term in terms:
        lines += [
            f"{term}_head = nn.Linear(3, 1).double()",
            f"{term} = {term}_head(h{choose.randint(2, 6)}).exp().mean()",
        ]
    weights = {term: choose.choice([1, 0.5, -2]) for term in terms}
    total = " + ".join(f"{weight} * {term}" for term, weight in weights.items())
    return "\n".join(lines), weights, f"\ntotal = {total}\ntotal.backward()"


def real_gradients(path, source, call):
    variables = run_source(path, f"{source}\n{call}", None).variables
    modules = {name: value for name, value in variables.items() if isinstance(value, torch.nn.Module)}
    named = {f"{name}.{key}": p for name, module in modules.items() for key, p in module.named_parameters()}
    return {name: parameter.grad for name, parameter in named.items() if parameter.grad is not None}


@pytest.mark.parametrize("seed", range(60))
def test_each_term_reaches_what_its_own_backward_does(seed, tmp_path):
    source, weights, ending = program(seed)
    source = source.replace("REENTRANT", "True")
    report = run_source(tmp_path / "train.py", source + ending, {}).report
    for term in weights:
        assert set(loss_named(report, term).reaches) == set(
            real_gradients(tmp_path / "one.py", source, f"{term}.backward()")
        )


@pytest.mark.parametrize("seed", range(30))
def test_measured_norms_and_products_match_real_backwards(seed, tmp_path):
    source, weights, ending = program(seed)
    source = source.replace("REENTRANT", "False").replace(".double()", "" if seed % 2 else ".double()")
    report = run_source(tmp_path / "train.py", source + ending, {"measure": True}).report
    calls = {term: f"({weight} * {term}).backward()" for term, weight in weights.items()} | {"total": ending}
    real = {term: real_gradients(tmp_path / "one.py", source, call) for term, call in calls.items()}
    for term, gradients in real.items():
        norms = {name: gradient.norm().item() for name, gradient in gradients.items()}
        assert loss_named(report, term).norms == pytest.approx(norms, rel=1e-4, abs=1e-7)
    for overlap in report.overlaps:
        one, other = (real[name] for name in overlap.losses)
        products = {name: (one[name] * other[name]).sum().item() for name in one.keys() & other.keys()}
        assert overlap.dots == pytest.approx(products, rel=1e-4, abs=1e-7)
