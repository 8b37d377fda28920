"""The last stage makes a NaN, which is passed to the first.

expect: nonfinite-gradient
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

front = nn.Sequential(nn.Linear(6, 8), nn.Tanh())
middle = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
back = nn.Linear(8, 3)
optimizer = torch.optim.SGD([*front.parameters(), *middle.parameters(), *back.parameters()], lr=0.1)
for step in range(3):
    hidden = middle(front(torch.randn(8, 6)))
    received = hidden.detach().requires_grad_()
    loss = back(received).square().mean()
    spread = (received * (step < 2)).square().sum().sqrt()  # @origin
    optimizer.zero_grad()
    (loss + spread).backward()
    hidden.backward(received.grad)
    optimizer.step()
