"""Each weight's data becomes a piece of the flat copy after each step.

expect: clean
cell: label_loss, model.labels.* = applied
cell: label_loss, model.depth.* = none
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 8), nn.Tanh())
        self.labels, self.depth = nn.Linear(8, 3), nn.Linear(8, 1)

    def forward(self, x):
        hidden = self.body(x)
        return self.labels(hidden), self.depth(hidden)


model = Net().bfloat16()
halves = list(model.parameters())
master = _flatten_dense_tensors([p.detach() for p in halves]).float()
master.requires_grad = True
optimizer = torch.optim.Adam([master], lr=0.05)
for step in range(4):
    logits, depth = model(torch.randn(8, 6).to(model.labels.weight.dtype))
    label_loss = F.cross_entropy(logits.float(), torch.randint(3, (8,)))
    depth_loss = F.mse_loss(depth.float(), torch.randn(8, 1))
    (label_loss + depth_loss).backward()
    master.grad = _flatten_dense_tensors([p.grad.float() for p in halves])
    model.zero_grad()
    optimizer.step()
    master.grad = None
    for p, piece in zip(halves, _unflatten_dense_tensors(master.data, halves)):
        p.data.copy_(piece.data)
