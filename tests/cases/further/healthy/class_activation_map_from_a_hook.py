"""A backward hook takes the gradient that a class activation map needs, and the weights' share is cleared.

expect: clean
reaches: loss -> model.*
applied: optimizer <- loss
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

model = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 3))
optimizer = torch.optim.Adam(model.parameters())


def activation_map(x):
    slopes = []
    hidden = model[:2](x)
    hidden.register_hook(slopes.append)
    model[2](hidden).max().backward()
    return (slopes[0] * hidden).detach()


for step in range(4):
    print(activation_map(torch.randn(4)))
    loss = F.cross_entropy(model(torch.randn(5, 4)), torch.randint(3, (5,)))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
