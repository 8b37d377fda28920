"""The penalty's grad() call has no create_graph, so the term is a constant.

expect: dead-loss
losses: penalty
"""

import torch
from torch import nn

torch.manual_seed(0)

critic = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1))
optimizer = torch.optim.Adam(critic.parameters())

for step in range(3):
    real, fake = torch.randn(2, 5, 4)
    mixed = (0.5 * (real + fake)).requires_grad_()
    (slope,) = torch.autograd.grad(critic(mixed).sum(), mixed)  # @cut
    penalty = (slope.norm(dim=1) - 1).square().mean()
    distance = (critic(fake) - critic(real)).mean()
    optimizer.zero_grad()
    (distance + 10 * penalty).backward()
    optimizer.step()
