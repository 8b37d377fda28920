"""The best weights are restored between the forward and the backward.

expect: inplace-modified
parameters: model.2.weight
"""

import copy

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
best = copy.deepcopy(model.state_dict())

for step in range(3):
    loss = F.mse_loss(model(torch.randn(5, 4)), torch.randn(5, 1))  # @saved
    if step == 2:
        model.load_state_dict(best)  # @write
    optimizer.zero_grad()
    loss.backward()  # @raised
    optimizer.step()
