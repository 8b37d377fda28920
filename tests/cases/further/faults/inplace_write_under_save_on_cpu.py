"""Offloading hooks switch off the version check, so a write to a saved output goes unnoticed.

expect: untracked-write
"""

import torch
from torch import nn

torch.manual_seed(0)

model = nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for step in range(2):
    x = torch.randn(5, 4)
    with torch.autograd.graph.save_on_cpu():
        hidden = model(x).sigmoid()  # @saved
        hidden += x  # @write
        loss = hidden.square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
