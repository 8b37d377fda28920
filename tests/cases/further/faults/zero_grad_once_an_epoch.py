"""The gradient is cleared once an epoch, and clipping hides its growth.

expect: stale-gradient
parameters: model.*
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

model = nn.Linear(4, 3)
optimizer = torch.optim.Adam(model.parameters())

for epoch in range(2):
    optimizer.zero_grad()
    for step in range(3):
        loss = F.cross_entropy(model(torch.randn(5, 4)), torch.randint(3, (5,)))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()  # @step
