"""A batch whose gradient norm is too large is dropped, and the others are applied.

expect: clean
reaches: loss -> model.*
applied: optimizer <- loss
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

for size in (1.0, 1e4, 1.0, 1e4, 1.0):
    loss = F.mse_loss(model(size * torch.randn(5, 4)), torch.randn(5, 1))
    loss.backward()
    if nn.utils.clip_grad_norm_(model.parameters(), 1.0) < 100:
        optimizer.step()
    optimizer.zero_grad()
