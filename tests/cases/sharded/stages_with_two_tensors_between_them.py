"""A skip connection crosses the boundary beside the activation.

expect: clean
reaches: label_loss -> front.*, middle.*, back.*
reaches: skip_loss -> front.*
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
    outputs = early, middle(early)
    inputs = tuple(each.detach().requires_grad_() for each in outputs)
    label_loss = F.cross_entropy(back(inputs[1]), torch.randint(3, (8,)))
    skip_loss = inputs[0].square().mean()
    optimizer.zero_grad()
    (label_loss + skip_loss).backward()
    torch.autograd.backward(outputs, [each.grad for each in inputs])
    optimizer.step()
