"""Each stage asks grad() for its input's gradient and its own.

expect: clean
cell: loss, front.* = applied
cell: loss, back.* = applied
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
    copy = hidden.detach().requires_grad_()
    loss = F.cross_entropy(back(copy), torch.randint(3, (8,)))
    optimizer.zero_grad()
    passed, back.weight.grad, back.bias.grad = torch.autograd.grad(loss, [copy, back.weight, back.bias])
    hidden.backward(gradient=passed)
    optimizer.step()
