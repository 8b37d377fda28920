"""The step sits outside the batch loop, so all batches but the last are cleared.

expect: gradient-discarded
parameters: model.*
"""

import torch
from torch import nn

torch.manual_seed(0)

model = nn.Linear(4, 1)
optimizer = torch.optim.Adam(model.parameters())

for epoch in range(3):
    for x in torch.randn(3, 5, 4):
        for p in model.parameters():
            p.grad = None  # @cleared
        model(x).square().mean().backward()
    optimizer.step()
