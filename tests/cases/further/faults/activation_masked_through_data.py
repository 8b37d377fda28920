"""An in-place error was silenced with .data, so the softmax's backward uses the masked output.

expect: untracked-write
"""

import torch
from torch import nn

torch.manual_seed(0)

model = nn.Linear(4, 3)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for step in range(2):
    attention = model(torch.randn(5, 4)).softmax(1)  # @saved
    attention.data.masked_fill_(torch.tensor([False, False, True]), 0)  # @write
    loss = (attention @ torch.randn(3)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
