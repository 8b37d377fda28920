"""The page for a model with 10,000 parameter tensors must take under 2 s of CPU time and 2 MB.

Run `python benchmarks/page.py`. The time includes Graphviz's process, and the imports in the first case.
"""

import gc
import os
import random
import sys

import torch
from torch import nn

from autograd_probe import Report, probe
from autograd_probe.render import render

BLOCKS = 1250  # of 8 tensors each
SAMPLES = 128  # the most that a history holds
MOST_SECONDS, MOST_BYTES = 2.0, 2_000_000


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(4)
        self.up, self.gate, self.down = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.norm(x)
        return x + 0.01 * self.down(self.up(y) * self.gate(y))


def probed_step(*, frozen_share: float, measure: bool, nested: bool = False) -> Report:
    torch.manual_seed(0)
    trunk = nn.Sequential(*(Block() for _ in range(BLOCKS)))
    label_head, depth_head, edge_head = nn.Linear(4, 1), nn.Linear(4, 1), nn.Linear(4, 1)
    for parameter in trunk.parameters():
        parameter.requires_grad_(torch.rand(()).item() >= frozen_share)
    parts = (trunk, label_head, depth_head, edge_head)
    optimizer = torch.optim.SGD([p for part in parts for p in part.parameters() if p.requires_grad], lr=0.01)
    with probe(log=None, measure=measure) as recorder:
        features = trunk(torch.randn(2, 4))
        label_loss = label_head(features).square().mean()
        depth_loss = depth_head(features).square().mean()
        edge_loss = edge_head(features).square().mean()
        if nested:
            shape_loss = depth_loss + edge_loss
            (label_loss + shape_loss).backward()
        else:
            (label_loss + depth_loss + edge_loss).backward()
        optimizer.step()
    return recorder.report


def with_full_history(report: Report) -> Report:
    """Stretch the one sample to those of a long run. The noise keeps neighbouring cells from being drawn as one."""
    noise = random.Random(0)
    history = report.history
    history.iterations = list(range(0, 100 * SAMPLES, 100))
    for by_name in (history.losses, history.gradients, history.updates, *history.shares.values()):
        for name, (value,) in by_name.items():
            by_name[name] = [float(value or 0) * noise.lognormvariate(0, 1) for _ in range(SAMPLES)]
    return report


def cpu_seconds() -> float:
    return sum(os.times()[:4])


def main() -> int:
    cases = {
        "all trained": probed_step(frozen_share=0, measure=False),
        "all trained, measured": probed_step(frozen_share=0, measure=True),
        "half frozen at random, measured": probed_step(frozen_share=0.5, measure=True),
        "inner terms, measured, long run": with_full_history(probed_step(frozen_share=0, measure=True, nested=True)),
    }
    within_limits = True
    for name, report in cases.items():
        gc.collect()  # or one case would pay for collecting what building all the models left
        start = cpu_seconds()
        size = len(render(report, ".html"))
        seconds = cpu_seconds() - start
        within_limits &= seconds < MOST_SECONDS and size < MOST_BYTES
        print(f"{name:<34}{len(report.parameters):,} tensors  {seconds:.2f} s  {size / 1e6:.2f} MB")
    print("within the limits" if within_limits else f"over the limit of {MOST_SECONDS} s or {MOST_BYTES:,} bytes")
    return 0 if within_limits else 1


if __name__ == "__main__":
    sys.exit(main())
