"""A compiled program gets the findings, terms and cells that it gets uncompiled."""

import textwrap

import pytest
from compiled_programs import run_with, summary
from torch._dynamo.utils import counters

# Each program has a `model` and a function `objective`, and marks what is to be compiled with `compiled(...)`.
LOOP = """
optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.01)
for size in (6, 6, 5):
    optimizer.zero_grad()
    loss = objective(torch.randn(size, 4), torch.randint(4, (size,)))
    loss.backward()
    optimizer.step()
"""
LAYERS = "model = nn.ModuleDict({name: nn.Linear(4, 4) for name in ('body', 'left', 'right', 'extra')})\n"

PROGRAMS = {
    "terms with weights, signs and a running sum": """
        @compiled
        def objective(x, y):
            hidden = model["body"](x).relu_()
            total = F.cross_entropy(model["left"](hidden), y)
            spread = model["right"](hidden).var()
            switched_off = model["extra"](x).square().mean()
            total += 0.0 * switched_off
            return total - 0.1 * spread
    """,
    "a term that is detached, and one made without gradients": """
        @compiled
        def objective(x, y):
            hidden = model["body"](x)
            fit = F.cross_entropy(model["left"](hidden), y)
            size = model["right"](hidden).square().mean().detach()
            with torch.no_grad():
                drift = model["extra"](hidden).abs().mean()
            return fit + size + drift
    """,
    "cuts by .data, a decorator and a comparison": """
        @torch.no_grad()
        def teach(x):
            return model["extra"](x)

        @compiled
        def heads(x):
            hidden = model["body"](x)
            return model["left"](hidden.data), model["right"](x) * (hidden > 0).float(), teach(x)

        def objective(x, y):
            left, right, target = heads(x)
            fit, copying = F.cross_entropy(left, y), F.mse_loss(right, target)
            return fit + copying
    """,
    "indices and targets are no faults": """
        @compiled
        def objective(x, y):
            scores = model["body"](x)
            chosen = model["left"](x).gather(1, scores.detach().argmax(1, keepdim=True))
            value = chosen.square().mean()
            fit = F.cross_entropy(scores, y)
            agreement = F.mse_loss(model["right"](x), model["extra"](x).detach())
            anchor = model["extra"](x).abs().mean()
            return value + fit + agreement + anchor
    """,
    "a frozen layer that gradient passes, and one that it doesn't": """
        model["left"].requires_grad_(False)
        model["extra"].requires_grad_(False)

        @compiled
        def heads(x):
            return model["left"](model["body"](x)), model["right"](model["extra"](x))

        def objective(x, y):
            through, after = heads(x)
            first, second = F.cross_entropy(through, y), F.cross_entropy(after, y)
            return first + second
    """,
    "a criterion whose result is returned and forgotten": """
        @compiled
        def losses(x, y):
            hidden = model["extra"](model["body"](x))
            fit = F.cross_entropy(model["left"](hidden), y)
            helper = F.cross_entropy(model["right"](hidden), y)
            return fit, helper

        def objective(x, y):
            fit, _ = losses(x, y)
            return fit
    """,
    "terms in a dict that is summed inside and returned": """
        @compiled
        def losses(x, y):
            parts = {name: F.cross_entropy(layer(x), y) for name, layer in model.items()}
            return sum(parts.values()), parts

        def objective(x, y):
            global parts
            total, parts = losses(x, y)
            return total
    """,
    "terms in a dict that is summed outside": """
        @compiled
        def losses(x, y):
            return {name: F.cross_entropy(layer(x), y) for name, layer in model.items()}

        def objective(x, y):
            parts = losses(x, y)
            return sum(parts.values())
    """,
    "learned weights on terms that come in as arguments": """
        scales = nn.Parameter(torch.zeros(2))

        @compiled
        def balance(first, second):
            return torch.exp(-scales[0]) * first + torch.exp(-scales[1]) * second + scales.sum()

        def objective(x, y):
            fit = F.cross_entropy(model["left"](model["body"](x)), y)
            size = model["right"](model["extra"](x)).square().mean()
            return balance(fit, size)
    """,
    "results that are views, or written through views": """
        @compiled
        def heads(x):
            both = torch.zeros(len(x), 8)
            both[:, :4] = model["left"](x)
            hidden = 2 * model["body"](x)
            hidden[:, 0].add_(model["extra"](x)[:, 0])
            pair = model["right"](x).exp()
            return both, hidden, hidden.t(), pair[:, :2], pair[:, 2:]

        def objective(x, y):
            both, _, turned, front, back = heads(x)
            filled, gated, halves = both.square().mean(), turned.square().mean(), (front * back).mean()
            return filled + gated + halves
    """,
    "an argument that is written to": """
        @compiled
        def refine(hidden, x):
            hidden += model["extra"](x)
            return model["right"](x)

        def objective(x, y):
            hidden = model["body"](x)
            other = refine(hidden, x)
            fit, size = F.cross_entropy(model["left"](hidden), y), other.square().mean()
            return fit + size
    """,
    "a checkpoint and a custom Function inside": """
        class Reversed(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return x.clone()

            @staticmethod
            def backward(ctx, incoming):
                return -incoming

        def block(x):
            return model["body"](x).tanh(), model["extra"](x).detach()

        @compiled
        def objective(x, y):
            hidden, context = torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)
            fit = F.cross_entropy(model["left"](hidden * context), y)
            confusion = F.cross_entropy(model["right"](Reversed.apply(hidden)), y)
            return fit + confusion
    """,
    "a checkpoint around": """
        @compiled
        def block(x):
            return model["left"](x), model["right"](x)

        def objective(x, y):
            left, right = torch.utils.checkpoint.checkpoint(block, model["body"](x), use_reentrant=False)
            fit, size = F.cross_entropy(model["extra"](left), y), right.square().mean()
            return fit + size
    """,
    "a distribution, whose arguments are broadcast together": """
        @compiled
        def objective(x, y):
            policy = torch.distributions.Normal(model["left"](x), model["right"](x).exp(), validate_args=False)
            entropy = policy.entropy().mean()
            value = model["body"](policy.rsample()).mean()
            look = model["extra"](policy.sample()).mean()
            return value + look - 0.01 * entropy
    """,
    "a graph break in a helper": """
        def head(hidden, y):
            scores = model["left"](hidden.detach())
            torch._dynamo.graph_break()
            return F.cross_entropy(scores, y)

        @compiled
        def objective(x, y):
            hidden = model["body"](x)
            fit = head(hidden, y)
            size = model["right"](model["extra"](hidden)).square().mean()
            return fit + size
    """,
    "a graph break in a compiled module": """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.body, self.left, self.right = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)

            def forward(self, x):
                hidden = self.body(x)
                kept, left = hidden.detach(), self.left(hidden)
                torch._dynamo.graph_break()
                return {"left": left.view(-1, 2), "right": self.right(kept), "mean": kept.mean()}

        model = compiled(Net())

        def objective(x, y):
            out = model(x)
            fit, size = F.cross_entropy(out["right"], y), out["left"].square().mean()
            return fit + size
    """,
    "a line that takes another result in each iteration": """
        @compiled
        def heads(x):
            return [layer(x) for layer in model.values()]

        turns = iter([0, 1, 3])

        def objective(x, y):
            return F.cross_entropy(heads(x[:5])[next(turns)], y[:5])
    """,
    "an element of a stack": """
        @compiled
        def losses(x, y):
            fit = F.cross_entropy(model["left"](model["body"](x)), y)
            size = model["right"](model["extra"](x)).square().mean()
            return torch.stack([fit, size])

        def objective(x, y):
            return losses(x, y).sum()
    """,
    "a vector that is filled with terms": """
        @compiled
        def objective(x, y):
            parts = torch.zeros(3)
            parts[0] = F.cross_entropy(model["left"](model["body"](x)), y)
            parts[1] += model["right"](x).square().mean()
            parts[2] = model["extra"](x).abs().mean()
            parts[2] *= 0.0
            return parts.sum()
    """,
    "a term that is added as a number after a graph break": """
        @compiled
        def objective(x, y):
            hidden = model["extra"](model["body"](x))
            fit = F.cross_entropy(model["left"](hidden), y)
            size = model["right"](hidden).square().mean()
            logged = fit.item()
            total = fit + 0.5 * size.item()
            return total + 1e-8
    """,
    "a frozen teacher that only compiled code calls": """
        teacher = nn.Linear(4, 4).requires_grad_(False)

        @compiled
        def objective(x, y):
            return F.mse_loss(model["left"](model["body"](model["right"](model["extra"](x)))), teacher(x))
    """,
    "graphs without a backward": """
        @compiled
        def teach(x):
            return model["extra"](x).softmax(1)

        @compiled
        def size_of(hidden):
            return model["right"](hidden).square().mean().detach()

        def objective(x, y):
            with torch.no_grad():
                target = teach(x)
            hidden = model["body"](x)
            fit, size = F.cross_entropy(model["left"](hidden), target), size_of(hidden)
            return fit + size
    """,
    "suspect losses, on either side of a graph's edge": """
        @compiled
        def heads(x, y, odds):
            values = model["body"](x)[:, :1].tanh()
            error = (values - y.float()).square().mean()
            meant = F.mse_loss(model["body"](x).sum(1)[:, None], y.float())
            odd = F.binary_cross_entropy_with_logits(odds, x.sigmoid())
            return error + meant + odd, model["left"](x).softmax(1), model["right"](x).sum(1).unsqueeze(1)

        def objective(x, y):
            inner, probabilities, column = heads(x, y, model["extra"](x).sigmoid())
            fit, pairs = F.cross_entropy(probabilities, y), F.mse_loss(column, y.float())
            return inner + fit + pairs
    """,
    "layers that are compiled one by one": """
        class Block(nn.Module):
            def __init__(self):
                super().__init__()
                self.mix, self.gate = nn.Linear(4, 4), nn.Linear(4, 1)

            def forward(self, x):
                self.balance = self.gate(x.detach()).square().mean()
                return x + self.mix(x).tanh()

        model = nn.ModuleList([model["body"], *(compiled(Block()) for _ in range(3))])

        def objective(x, y):
            for layer in model:
                x = layer(x)
            fit, first, last = F.cross_entropy(x, y), model[1].balance, model[3].balance
            return fit + first + last
    """,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_report_is_that_of_the_uncompiled_program(name, tmp_path):
    program = LAYERS + textwrap.dedent(PROGRAMS[name]) + LOOP
    eager, compiled = run_with(None, tmp_path, program), run_with("aot_eager", tmp_path, program)
    assert (eager.error, compiled.error) == (None, None)
    assert counters["aot_autograd"]["ok"]
    assert summary(compiled.report) == summary(eager.report)
