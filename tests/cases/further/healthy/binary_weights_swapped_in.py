"""The weights are binarised through .data for the forward and backward, and restored before the step.

expect: clean
reaches: loss -> model.*
applied: optimizer <- loss
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

model = nn.Sequential(nn.Linear(4, 6), nn.Hardtanh(), nn.Linear(6, 3))
optimizer = torch.optim.Adam(model.parameters())

for step in range(4):
    real_weights = [p.data.clone() for p in model.parameters()]
    for p in model.parameters():
        p.data.copy_(p.data.sign())
    loss = F.cross_entropy(model(torch.randn(5, 4)), torch.randint(3, (5,)))
    optimizer.zero_grad()
    loss.backward()
    for p, real in zip(model.parameters(), real_weights):
        p.data.copy_(real)
    optimizer.step()
