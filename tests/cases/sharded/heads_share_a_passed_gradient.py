"""Two heads run backward to a copy of the features, and the trunk runs once.

expect: clean
reaches: label_loss -> front.*, back.*
reaches: code_loss -> front.*, middle.*
cell: code_loss, front.* = applied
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
    hidden = front(torch.randn(8, 6))
    copy = hidden.detach()
    copy.requires_grad = True
    optimizer.zero_grad()
    label_loss = F.cross_entropy(back(copy), torch.randint(3, (8,)))
    label_loss.backward()
    code_loss = middle(copy).square().mean()
    code_loss.backward()
    hidden.backward(copy.grad)
    optimizer.step()
