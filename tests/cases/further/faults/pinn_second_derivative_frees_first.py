"""The second derivative is taken without create_graph, which frees the graph that the boundary term needs.

expect: graph-freed
"""

import torch
from torch import nn

torch.manual_seed(0)

model = nn.Sequential(nn.Linear(1, 6), nn.Tanh(), nn.Linear(6, 1))
x = torch.linspace(0, 1, 5)[:, None].requires_grad_()

u = model(x)  # @link
(slope,) = torch.autograd.grad(u.sum(), x, create_graph=True)
(curvature,) = torch.autograd.grad(slope.sum(), x)  # @freed
residual = (curvature + u).square().mean()  # @link
residual.backward()  # @raised
