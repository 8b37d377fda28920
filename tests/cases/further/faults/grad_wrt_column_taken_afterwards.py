"""The derivative is asked for with respect to a column that is sliced after the forward.

expect: unused-input
"""

import torch
from torch import nn

torch.manual_seed(0)

model = nn.Sequential(nn.Linear(2, 6), nn.Tanh(), nn.Linear(6, 1))
points = torch.rand(5, 2, requires_grad=True)

u = model(points)
time = points[:, 1]  # @cut
(rate,) = torch.autograd.grad(u.sum(), time, create_graph=True)  # @raised
rate.square().mean().backward()
