"""Each task's gradient is copied out and cleared, then the projected sum is assigned back.

expect: clean
reaches: depth_loss -> model.*
reaches: class_loss -> model.*
applied: optimizer <- depth_loss, class_loss
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4))
optimizer = torch.optim.Adam(model.parameters())


def project(grad, other):
    overlap = torch.dot(grad, other)
    return grad - overlap / other.square().sum() * other if overlap < 0 else grad


for step in range(4):
    output = model(torch.randn(5, 4))
    depth_loss = F.l1_loss(output[:, 0], torch.rand(5))
    class_loss = F.cross_entropy(output[:, 1:], torch.randint(3, (5,)))
    flat = []
    for objective in (depth_loss, class_loss):
        optimizer.zero_grad()
        objective.backward(retain_graph=True)
        flat.append(torch.cat([p.grad.clone().flatten() for p in model.parameters()]))
    merged = project(flat[0], flat[1]) + project(flat[1], flat[0])
    offset = 0
    for p in model.parameters():
        p.grad = merged[offset : offset + p.numel()].view_as(p).clone()
        offset += p.numel()
    optimizer.step()
