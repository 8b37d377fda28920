"""Hooks on the AccumulateGrad nodes update each weight with momentum, and a term is detached.

expect: dead-loss
cell: label_loss, model.labels.* = applied
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 8), nn.Tanh())
        self.labels, self.depth = nn.Linear(8, 3), nn.Linear(8, 1)

    def forward(self, x):
        hidden = self.body(x)
        return self.labels(hidden), self.depth(hidden)


model = Net()
nodes, velocity = [], {p: torch.zeros_like(p) for p in model.parameters()}


def update(p):
    @torch.no_grad()
    def hook(*_):
        velocity[p].mul_(0.9).add_(p.grad)
        p.sub_(0.1 * velocity[p])
        p.grad = None

    return hook


for p in model.parameters():
    nodes.append(p.expand_as(p).grad_fn.next_functions[0][0])
    nodes[-1].register_hook(update(p))
for step in range(4):
    logits, depth = model(torch.randn(8, 6).to(model.labels.weight.dtype))
    label_loss = F.cross_entropy(logits.float(), torch.randint(3, (8,)))
    depth_loss = F.mse_loss(depth.float(), torch.randn(8, 1))
    (label_loss + depth_loss.detach()).backward()  # @cut
