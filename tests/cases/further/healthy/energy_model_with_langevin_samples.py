"""Negative samples come from gradient steps on the input while the model is frozen.

expect: clean
reaches: contrast -> energy.*
applied: optimizer <- contrast, magnitude
"""

import torch
from torch import nn

torch.manual_seed(0)

energy = nn.Sequential(nn.Linear(2, 6), nn.SiLU(), nn.Linear(6, 1))
optimizer = torch.optim.Adam(energy.parameters())


def draw():
    energy.requires_grad_(False)
    samples = torch.randn(5, 2, requires_grad=True)
    for _ in range(3):
        samples.data.add_(0.01 * torch.randn(5, 2))
        energy(samples).sum().backward()
        samples.data.add_(-0.1 * samples.grad.data)
        samples.grad.detach_()
        samples.grad.zero_()
    energy.requires_grad_(True)
    return samples.detach()


for step in range(4):
    real, fake = energy(torch.cat([torch.randn(5, 2), draw()])).chunk(2)
    contrast, magnitude = (real - fake).mean(), (real**2 + fake**2).mean()
    optimizer.zero_grad()
    (contrast + 0.1 * magnitude).backward()
    optimizer.step()
