"""The penalty runs over state_dict(), whose tensors are detached.

expect: dead-loss
losses: penalty
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for step in range(3):
    weights = model.state_dict()  # @cut
    penalty = sum(w.abs().sum() for w in weights.values())
    fit = F.mse_loss(model(torch.randn(5, 4)), torch.randn(5, 1))
    optimizer.zero_grad()
    (fit + 0.01 * penalty).backward()
    optimizer.step()
