"""A term of the last stage is detached.

expect: dead-loss
losses: size_loss*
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
    logits = back(received)
    loss = F.cross_entropy(logits, torch.randint(3, (8,)))
    size_loss = logits.detach().square().mean()  # @cut
    optimizer.zero_grad()
    (loss + size_loss).backward()
    hidden.backward(received.grad)
    optimizer.step()
