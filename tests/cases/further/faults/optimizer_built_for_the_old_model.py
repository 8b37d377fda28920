"""The model is rebuilt for a new fold, and the optimizer still holds the first one.

expect: unreached-parameter
parameters: template.*
"""

import copy

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

template = nn.Linear(4, 3)
optimizer = torch.optim.SGD(template.parameters(), lr=0.1)
model = copy.deepcopy(template)

for step in range(3):
    loss = F.cross_entropy(model(torch.randn(5, 4)), torch.randint(3, (5,)))
    model.zero_grad()
    loss.backward()
    optimizer.step()
