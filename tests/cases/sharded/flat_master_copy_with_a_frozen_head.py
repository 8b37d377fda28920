"""A frozen head is part of the flat copy, and an average of the model follows the weights.

expect: clean
"""

import copy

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


class FlatOptimizer:
    def __init__(self, parameters):
        self.halves = list(parameters)
        flat = torch.zeros(sum(p.numel() for p in self.halves))
        offset = 0
        for p in self.halves:
            flat[offset : offset + p.numel()].copy_(p.data.view(-1))
            offset += p.numel()
        self.master = nn.Parameter(flat)
        self.master.grad = self.master.data.new(len(flat))
        self.inner = torch.optim.Adam([self.master], lr=0.05)

    def step(self):
        offset = 0
        for p in self.halves:
            grad = p.grad.data if p.grad is not None else p.data.new_zeros(p.shape)
            self.master.grad.data[offset : offset + p.numel()].copy_(grad.view(-1))
            offset += p.numel()
        self.master.grad.data.mul_(1 / 128)
        self.inner.step()
        offset = 0
        for p in self.halves:
            p.data.copy_(self.master.data[offset : offset + p.numel()].view_as(p.data))
            offset += p.numel()

    def zero_grad(self):
        for p in self.halves:
            p.grad = None
        self.master.grad.zero_()


model = Net().bfloat16()
model.depth.requires_grad_(False)
average = copy.deepcopy(model)
optimizer = FlatOptimizer(model.parameters())
for step in range(4):
    logits, depth = model(torch.randn(8, 6).to(model.labels.weight.dtype))
    label_loss = F.cross_entropy(logits.float(), torch.randint(3, (8,)))
    depth_loss = F.mse_loss(depth.float(), torch.randn(8, 1))
    optimizer.zero_grad()
    (label_loss * 128).backward()
    optimizer.step()
    for slow, p in zip(average.parameters(), model.parameters()):
        slow.data.lerp_(p.data, 0.1)
