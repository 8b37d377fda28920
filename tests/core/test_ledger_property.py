"""Random schedules of backward, clear and step, checked against arithmetic.

The learning rate is zero, so each term's gradient is a constant, and `.grad` must be a sum of those constants.
"""

import random

import pytest
import torch
from scripts import run_source

SETUP = """
trunk, left, right = nn.Linear(3, 3).double(), nn.Linear(3, 1).double(), nn.Linear(3, 1).double()
x = torch.randn(5, 3).double()
named = {f"{name}.{key}": p for name in ("trunk", "left", "right") for key, p in globals()[name].named_parameters()}
seen, gradients = {}, {}

def record(term_name, term):
    found = torch.autograd.grad(term, list(named.values()), retain_graph=True, allow_unused=True)
    gradients[term_name] = {name: grad for name, grad in zip(named, found) if grad is not None}

def look(optimizer_name, module):
    pairs = [(name, p) for name, p in named.items() if name.startswith(module)]
    seen[optimizer_name] = {name: p.grad.clone() for name, p in pairs if p.grad is not None}
"""
FORWARDS = ["left(trunk(x))", "right(trunk(x))", "left(trunk(x).detach())", "left(x) * right(trunk(x))", "trunk(x)"]
CLEARS = [
    "{m}.zero_grad()",
    "{m}.zero_grad(set_to_none=False)",
    "clearer_{m}.zero_grad()",
    "{m}.weight.grad = None",
    "if {m}.bias.grad is not None: {m}.bias.grad.zero_()",
    "if {m}.bias.grad is not None: {m}.bias.grad.data.fill_(0)",
    "if {m}.weight.grad is not None: {m}.weight.grad = torch.zeros_like({m}.weight)",
]
KEEPS = [
    "nn.utils.clip_grad_norm_({m}.parameters(), 1e9)",
    "if {m}.weight.grad is not None: {m}.weight.grad = {m}.weight.grad.flatten().clone().view_as({m}.weight)",
    "if {m}.weight.grad is not None: {m}.weight.grad.mul_(1.0)",
]
MODULES = ["trunk", "left", "right"]


def schedule(seed):
    choose = random.Random(seed)
    lines = [f"clearer_{m} = torch.optim.SGD({m}.parameters(), lr=0)" for m in MODULES]
    for index in range(16):
        module, action = choose.choice(MODULES), choose.random()
        if action < 0.4:
            terms = [f"term_{index}_{part}" for part in range(choose.randint(1, 2))]
            for term in terms:
                lines += [
                    f"{term} = ({choose.choice(FORWARDS)} + {choose.random()}).sin().mean()",
                    f"record({term!r}, {term})",
                ]
            inputs = choose.choice(["", "", f"inputs=list({module}.parameters())"])
            lines.append(f"({' + '.join(terms)}).backward({inputs})")
        elif action < 0.7:
            lines.append(choose.choice(CLEARS + KEEPS).format(m=module))
        else:  # an optimizer for each step, so that the report keeps the steps apart
            name = f"optimizer_{index}"
            lines += [
                f"{name} = torch.optim.SGD({module}.parameters(), lr=0)",
                f"look({name!r}, {module!r})",
                f"{name}.step()",
            ]
    return SETUP + "\n".join(lines)


@pytest.mark.parametrize("seed", range(80))
def test_the_gradient_at_each_step_is_the_sum_of_the_listed_terms(seed, tmp_path):
    outcome = run_source(tmp_path / "train.py", schedule(seed), {})
    assert outcome.error is None
    updates = {update.optimizer: update.applied for update in outcome.report.updates}
    gradients, seen = outcome.variables["gradients"], outcome.variables["seen"]
    for optimizer, found in seen.items():
        assert set(updates[optimizer]) <= set(found)
        for name, grad in found.items():
            listed = sum((gradients[term][name] for term in updates[optimizer].get(name, ())), torch.zeros_like(grad))
            torch.testing.assert_close(grad, listed)
