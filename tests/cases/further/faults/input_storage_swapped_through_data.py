"""One input tensor gets each micro-batch by assignment to .data, and backward comes after the last.

expect: untracked-write
"""

import torch
from torch import nn

torch.manual_seed(0)

model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
holder, total = torch.empty(5, 4), 0

for batch in torch.randn(3, 5, 4):
    holder.data = batch  # @write
    total = total + model(holder).square().mean()  # @saved
total.backward()
optimizer.step()
