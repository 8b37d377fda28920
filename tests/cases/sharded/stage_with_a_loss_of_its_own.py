"""The first stage has an auxiliary loss, which runs backward together with the passed gradient.

expect: clean
reaches: loss -> front.*, middle.*, back.*
reaches: size_loss -> front.*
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
    early = front(torch.randn(8, 6))
    size_loss = early.square().mean()
    hidden = middle(early)
    received = hidden.detach().requires_grad_()
    loss = F.cross_entropy(back(received), torch.randint(3, (8,)))
    optimizer.zero_grad()
    loss.backward()
    torch.autograd.backward([hidden, size_loss], [received.grad, None])
    optimizer.step()
