"""The first stage's backward is missing.

expect: unreached-parameter
parameters: front.*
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
    first = front(torch.randn(8, 6))
    into_middle = first.detach().requires_grad_()  # @cut
    second = middle(into_middle)
    into_back = second.detach().requires_grad_()
    loss = F.cross_entropy(back(into_back), torch.randint(3, (8,)))
    optimizer.zero_grad()
    loss.backward()
    second.backward(into_back.grad)
    optimizer.step()
