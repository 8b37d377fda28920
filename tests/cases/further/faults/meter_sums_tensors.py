"""An average meter is handed the loss tensor.

expect: graph-retained
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Meter:
    def __init__(self):
        self.sum, self.count = 0, 0

    def update(self, value, n):
        self.sum += value * n  # @holder
        self.count += n


model, meter = nn.Linear(4, 1), Meter()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for step in range(6):
    loss = F.mse_loss(model(torch.randn(5, 4)), torch.randn(5, 1))
    meter.update(loss, 5)  # @holder
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
