"""A layer is frozen midway, and the clearing skips frozen layers, so its last gradient is applied again and again.

expect: stale-gradient
parameters: model.0.*
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for step in range(5):
    if step == 2:
        model[0].requires_grad_(False)
    for p in model.parameters():
        if p.requires_grad:
            p.grad = None
    F.mse_loss(model(torch.randn(5, 4)), torch.randn(5, 1)).backward()
    optimizer.step()  # @step
