"""The learned temperature passes through math.exp, which returns a number.

expect: unreached-parameter
parameters: log_scale
"""

import math

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

model, log_scale = nn.Linear(4, 3), nn.Parameter(torch.tensor(0.0))
optimizer = torch.optim.Adam([*model.parameters(), log_scale])

for step in range(3):
    scale = math.exp(log_scale)  # @cut
    loss = F.cross_entropy(scale * model(torch.randn(5, 4)), torch.randint(3, (5,)))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
