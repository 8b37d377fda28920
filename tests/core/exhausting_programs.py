"""Programs that run out of memory, and the process that runs them under a limit on its address space.

`python exhausting_programs.py FOLDER` saves each program's report there, and the outcome of each of its edits.
"""

import contextlib
import gc
import io
import json
import os
import resource
import sys
import textwrap
from pathlib import Path

ROOM = 30 * 2**20
HEAD = """\
import torch
from torch import nn
class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query = nn.Linear(4, 4)
    def forward(self, hidden, scale=1):
        weights = (scale * self.query(hidden) @ hidden.T).softmax(-1)
        return hidden + weights @ hidden
model = Attention()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
batches = [torch.randn(750, 4) for _ in range(16)]
"""
PROGRAMS = {
    "a list of losses": """
        losses = []
        for batch in batches:
            # the model's answer
            output = model(batch)

            losses.append(output.mean())
        print(sum(losses))
    """,
    "a running total in a function": """
        def evaluate(net):
            net.eval()
            total = 0
            for batch in batches:
                noise = torch.rand(750, 750).mean()
                total += net(batch + noise).square().mean()
            return total / len(batches)
        model(batches[0]).sum().backward()
        optimizer.step()
        score = evaluate(model)
    """,
    "a meter": """
        class Meter:
            sum = 0
            def update(self, value):
                self.sum = self.sum + value
        meters = Meter()
        for batch in batches:
            meters.update(model(batch).mean())
    """,
    "two lists": """
        outputs, records = [], []
        for batch in batches:
            output = model(batch)
            outputs.append(output)
            records.append({"size": 4, "error": output.abs().mean()})
    """,
    "a growing tensor": """
        everything = torch.empty(0, 4)
        for batch in batches:
            everything = torch.cat([everything, model(batch)])
    """,
    "a comprehension": """
        outputs = torch.stack([model(batch) for batch in batches])
    """,
    "a total that backward needs": """
        def total_loss():
            total = 0
            for batch in batches:
                total = total + model(batch).mean()
            return total
        loss = total_loss() / 16
        loss.backward()
    """,
    "a metric beside the training": """
        probe_head = Attention()
        scores = []
        for batch in batches:
            model(batch[:8]).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            scores.append(probe_head(batch).mean())
    """,
    "retained graphs": """
        history = []
        for batch in batches:
            loss = model(batch).mean()
            loss.backward(retain_graph=True)
            history.append(loss)
    """,
    "a carried state": """
        state = torch.zeros(750, 4)
        for batch in batches:
            state = model(batch + state)
            loss = state.mean()
            loss.backward(retain_graph=True)
    """,
    "a loop over blocks": """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.blocks = nn.ModuleList(Attention() for _ in range(16))
            def forward(self, hidden):
                for block in self.blocks:
                    hidden = hidden + block(hidden, scale=0.5)
                return hidden
        net = Net()
        for batch in batches[:1]:
            net(batch).mean().backward()
    """,
    "a sequence": """
        net = nn.Sequential(*[Attention() for _ in range(16)])
        net(batches[0]).mean().backward()
    """,
    "plain layers": """
        net = nn.Sequential(*[layer for _ in range(16) for layer in (nn.Conv1d(2, 2, 1), nn.Tanh())]).double()
        net(torch.randn(1, 2, 140_000).double()).mean().backward()
    """,
    "a recurrence that keeps its states": """
        state, states = batches[0], []
        for batch in batches:
            state = model(state + batch)
            states.append(state)
        torch.stack(states).mean().backward()
    """,
    "a model in eval mode": """
        net = nn.Sequential(*[Attention() for _ in range(16)]).eval()
        def predict(batch):
            output = net(batch)
            return output.argmax(-1)
        print(predict(batches[0]))
    """,
    "a frozen critic in eval mode": """
        critic = nn.Sequential(*[Attention() for _ in range(16)]).eval().requires_grad_(False)
        def judge(output):
            return critic(output).mean()
        loss = judge(model(batches[0]))
        loss.backward()
    """,
    "outputs without graphs": """
        maps = []
        with torch.no_grad():
            for batch in batches:
                maps.append(model(batch) @ batch.T)
    """,
    "a broadcast": """
        output = nn.Linear(4, 1)(torch.randn(200_000, 4))
        loss = (output - torch.randn(200_000)).square().mean()
    """,
    "in backward": """
        tables = nn.ModuleList(nn.Embedding(1000, 550) for _ in range(9))
        loss = sum(table(torch.tensor([0])).sum() for table in tables)
        loss.backward()
    """,
    "in a step": """
        tables = nn.ModuleList(nn.Embedding(1000, 550) for _ in range(5))
        adam = torch.optim.Adam(tables.parameters())
        sum(table(torch.tensor([0])).sum() for table in tables).backward()
        adam.step()
    """,
    "in a recomputation": """
        from torch.utils.checkpoint import checkpoint
        net = nn.Sequential(*[Attention() for _ in range(16)])
        checkpoint(net, batches[0].requires_grad_(), use_reentrant=True).mean().backward()
    """,
    "caught": """
        net = nn.Sequential(*[Attention() for _ in range(16)])
        for size in (750, 725, 500):
            try:
                net(batches[0][:size]).mean().backward()
                break
            except RuntimeError:
                print("too large:", size)
    """,
}


def run_limited(path, source, block):
    """Return the exception that ended the program, and what it printed."""
    path.write_text(source)
    variables, printed = {"__name__": "__main__"}, io.StringIO()
    # Python keeps a few MB of its heap free while these pin it. Otherwise chance decides if the probe can count at all.
    variables["pins"] = [bytes(400) for _ in range(10_000)][::500]
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (used + ROOM, before[1]))
    try:
        with contextlib.redirect_stdout(printed), block:
            exec(compile(source, path, "exec"), variables)
    except Exception as error:
        return repr(error), printed.getvalue()
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
        variables.clear()
    return None, printed.getvalue()


def main(folder):
    import torch
    import torch._dynamo  # optimizers and checkpoints import it, which takes more room than there is
    from scripts import edited

    from autograd_probe import probe

    torch.ones(500, 500, requires_grad=True).mm(torch.ones(500, 500)).sum().backward()  # threads and buffers, too
    os.chdir(folder)
    gc.disable()  # a cycle through the probe would keep one program's tensors for the next
    for number, (name, body) in enumerate(PROGRAMS.items()):
        source = HEAD + textwrap.dedent(body)
        block = probe(log=None)
        error, printed = run_limited(folder / f"train_{number}.py", source, block)
        report = block.report
        report.save(f"{name}.json")
        edits = [edit for finding in report.findings[:1] for edit in finding.edits]
        sources = [edited(source, edit) for edit in edits]
        repaired = [run_limited(folder / "repaired.py", each, contextlib.nullcontext())[0] for each in sources]
        Path(f"{name}.outcome").write_text(json.dumps({"error": error, "printed": printed, "repaired": repaired}))


if __name__ == "__main__":
    sys.path[:0] = map(str, Path(__file__).parents[1:3])  # the tests' helpers, and the package
    main(Path(sys.argv[1]))
