"""A loop hands the gradient down three stages, as a copy.

expect: clean
reaches: label_loss -> front.*, middle.*, back.*
cell: size_loss, front.* = applied
applied: optimizer <- label_loss, size_loss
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
    inputs, outputs, x = [], [], torch.randn(8, 6)
    for stage in (front, middle, back):
        inputs.append(x.detach().clone().requires_grad_(stage is not front))
        x = stage(inputs[-1])
        outputs.append(x)
    label_loss = F.cross_entropy(x, torch.randint(3, (8,)))
    size_loss = x.square().mean()
    optimizer.zero_grad()
    (label_loss + 0.1 * size_loss).backward()
    for number in (1, 0):
        torch.autograd.backward([outputs[number]], [inputs[number + 1].grad.clone()])
    optimizer.step()
