"""A moving average of the weights is computed with grad mode on.

expect: graph-retained
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
shadow = {name: p.detach().clone() for name, p in model.named_parameters()}

for step in range(6):
    loss = F.mse_loss(model(torch.randn(5, 4)), torch.randn(5, 1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    for name, p in model.named_parameters():
        shadow[name] = 0.99 * shadow[name] + 0.01 * p  # @holder
