"""The weight penalty is computed once, before the loop.

expect: graph-freed
losses: penalty
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
penalty = model.weight.square().sum()

for step in range(3):
    fit = F.mse_loss(model(torch.randn(5, 4)), torch.randn(5, 1))
    loss = fit + 0.01 * penalty  # @link
    optimizer.zero_grad()
    loss.backward()  # @freed @raised
    optimizer.step()  # @write
