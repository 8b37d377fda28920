"""The plain step was left in when the scaler's was added.

expect: stale-gradient
parameters: model.*
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
scaler = torch.amp.GradScaler("cpu")

for step in range(3):
    optimizer.zero_grad()
    loss = F.mse_loss(model(torch.randn(5, 4)), torch.randn(5, 1))
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.step()  # @step
