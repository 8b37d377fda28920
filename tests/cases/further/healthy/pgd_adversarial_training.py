"""The attack's backward is for the perturbation; what it leaves on the weights is cleared on purpose.

expect: clean
reaches: robust_loss -> model.*
applied: optimizer <- robust_loss
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

model = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 3))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)


def attack(x, y):
    delta = torch.zeros_like(x, requires_grad=True)
    for _ in range(3):
        attack_loss = F.cross_entropy(model(x + delta), y)
        attack_loss.backward()
        delta.data = (delta + 0.02 * delta.grad.detach().sign()).clamp(-0.05, 0.05)
        delta.grad.zero_()
    return delta.detach()


for step in range(4):
    x, y = torch.randn(5, 4), torch.randint(3, (5,))
    robust_loss = F.cross_entropy(model(x + attack(x, y)), y)
    optimizer.zero_grad()
    robust_loss.backward()
    optimizer.step()
