"""A batch without labels gives a NaN mean, which the loop tests for and skips.

expect: clean
reaches: loss -> model.*
applied: optimizer <- loss
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

model = nn.Linear(4, 3)
optimizer = torch.optim.Adam(model.parameters())

for labels in torch.tensor([[0, 1], [-100, -100], [2, -100], [1, 1]]):
    loss = F.cross_entropy(model(torch.randn(2, 4)), labels)
    if not torch.isfinite(loss):
        continue
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
