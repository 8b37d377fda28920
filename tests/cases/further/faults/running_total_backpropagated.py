"""The running total is never reset, so each backward runs into the earlier batches.

expect: graph-freed
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
total = 0

for step in range(3):
    batch_loss = F.mse_loss(model(torch.randn(5, 4)), torch.randn(5, 1))
    total += batch_loss  # @link
    optimizer.zero_grad()
    total.backward()  # @freed @raised
    optimizer.step()
