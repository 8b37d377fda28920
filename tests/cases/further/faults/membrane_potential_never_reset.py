"""A spiking layer keeps its potential as an attribute from one batch to the next.

expect: graph-freed
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Leaky(nn.Module):
    def __init__(self):
        super().__init__()
        self.potential = 0.0

    def forward(self, current):
        self.potential = 0.9 * self.potential + current  # @link
        return torch.sigmoid(self.potential - 1)


model = nn.Sequential(nn.Linear(4, 3), Leaky())
optimizer = torch.optim.Adam(model.parameters())

for step in range(3):
    loss = F.cross_entropy(model(torch.randn(5, 4)), torch.randint(3, (5,)))
    optimizer.zero_grad()
    loss.backward()  # @freed @raised
    optimizer.step()
