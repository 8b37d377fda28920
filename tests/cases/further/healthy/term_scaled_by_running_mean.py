"""A term is divided by a running mean of its own earlier values.

expect: clean
reaches: fit -> model.*
applied: optimizer <- fit, decay
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

model = nn.Linear(4, 1)
optimizer = torch.optim.Adam(model.parameters())
typical = 1.0

for step in range(4):
    fit = F.mse_loss(model(torch.randn(5, 4)), torch.randn(5, 1))
    decay = model.weight.square().sum()
    typical = 0.9 * typical + 0.1 * fit.item()
    loss = fit / typical + 0.01 * decay
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
