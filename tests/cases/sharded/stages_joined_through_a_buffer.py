"""Activations and gradients are copied through buffers that every iteration uses again.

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
forward_buffer, backward_buffer = torch.empty(8, 8), torch.empty(8, 8)
for step in range(3):
    hidden = middle(front(torch.randn(8, 6)))
    forward_buffer.copy_(hidden.detach())
    received = forward_buffer.clone().requires_grad_()
    loss = F.cross_entropy(back(received), torch.randint(3, (8,)))
    optimizer.zero_grad()
    loss.backward()
    backward_buffer.copy_(received.grad)
    hidden.backward(backward_buffer)
    optimizer.step()
