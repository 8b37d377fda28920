"""One backward serves both the weights and a perturbation that is kept between steps.

expect: clean
reaches: loss -> model.*
applied: optimizer <- loss
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

model = nn.Linear(4, 3)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
noise = torch.zeros(5, 4)

for step in range(5):
    delta = noise.clone().requires_grad_()
    loss = F.cross_entropy(model(torch.randn(5, 4) + delta), torch.randint(3, (5,)))
    optimizer.zero_grad()
    loss.backward()
    noise.add_(0.01 * delta.grad.sign()).clamp_(-0.05, 0.05)
    optimizer.step()
