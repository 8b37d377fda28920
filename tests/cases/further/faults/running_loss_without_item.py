"""The epoch's total adds the loss tensor itself.

expect: graph-retained
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
running = 0.0

for step in range(6):
    loss = F.mse_loss(model(torch.randn(5, 4)), torch.randn(5, 1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    running += loss  # @holder
