"""Weights and gradients are views of one parameter and of its gradient, and the optimizer has only that.

expect: clean
cell: label_loss, model.labels.* = applied | unknown
cell: label_loss, model.depth.* = none
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 8), nn.Tanh())
        self.labels, self.depth = nn.Linear(8, 3), nn.Linear(8, 1)

    def forward(self, x):
        hidden = self.body(x)
        return self.labels(hidden), self.depth(hidden)


model = Net()
sizes = [p.numel() for p in model.parameters()]
flat = nn.Parameter(torch.cat([p.detach().flatten() for p in model.parameters()]))
flat.grad = torch.zeros_like(flat)
for p, weights, gradients in zip(model.parameters(), flat.data.split(sizes), flat.grad.split(sizes)):
    p.data, p.grad = weights.view_as(p), gradients.view_as(p)
optimizer = torch.optim.Adam([flat], lr=0.01)
for step in range(4):
    logits, depth = model(torch.randn(8, 6).to(model.labels.weight.dtype))
    label_loss = F.cross_entropy(logits.float(), torch.randint(3, (8,)))
    depth_loss = F.mse_loss(depth.float(), torch.randn(8, 1))
    optimizer.zero_grad(set_to_none=False)
    (label_loss + depth_loss).backward()
    optimizer.step()
