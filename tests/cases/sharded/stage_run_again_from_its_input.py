"""The first stage runs without a graph, and again once its gradient has come.

expect: clean
cell: loss, front.* = applied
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
    x = torch.randn(8, 6)
    with torch.no_grad():
        hidden = middle(front(x))
    received = nn.Parameter(hidden)
    loss = F.cross_entropy(back(received), torch.randint(3, (8,)))
    optimizer.zero_grad()
    loss.backward()
    middle(front(x)).backward(received.grad)
    optimizer.step()
