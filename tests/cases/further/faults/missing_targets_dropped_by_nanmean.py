"""Missing targets are NaN; nanmean hides them from the loss but not from the gradient.

expect: nonfinite-gradient
"""

import math

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

model = nn.Linear(4, 1)
optimizer = torch.optim.Adam(model.parameters())
target = torch.tensor([[1.0], [math.nan], [0.0]])

for step in range(3):
    errors = F.mse_loss(model(torch.randn(3, 4)), target, reduction="none")  # @origin
    loss = errors.nanmean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
