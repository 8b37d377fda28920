"""Microbatches are in flight in two stages at once, and their gradients wait in a queue.

expect: clean
reaches: loss -> front.*, middle.*, back.*
cell: loss, front.* = applied
"""

import collections

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

front = nn.Sequential(nn.Linear(6, 8), nn.Tanh())
middle = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
back = nn.Linear(8, 3)
optimizer = torch.optim.SGD([*front.parameters(), *middle.parameters(), *back.parameters()], lr=0.1)
for step in range(3):
    waiting, returned = collections.deque(), collections.deque()
    for x in [*torch.randn(4, 2, 6), None]:
        if x is not None:
            waiting.append(middle(front(x)))
            received = waiting[-1].detach().requires_grad_()
            received.retain_grad()
            loss = F.cross_entropy(back(received), torch.randint(3, (2,))) / 4
            torch.autograd.backward(loss, grad_tensors=None)
            returned.append(received.grad)
            del received
        if len(waiting) > 1 or x is None:
            torch.autograd.backward(waiting.popleft(), grad_tensors=returned.popleft())
    optimizer.step()
    optimizer.zero_grad()
