"""Validation runs without no_grad, and a deque keeps its losses.

expect: graph-retained
"""

from collections import deque

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

model, recent = nn.Linear(4, 1), deque(maxlen=100)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)


def validate():
    return F.mse_loss(model(torch.randn(5, 4)), torch.randn(5, 1))


for step in range(6):
    loss = F.mse_loss(model(torch.randn(5, 4)), torch.randn(5, 1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    recent.append(validate())  # @holder
