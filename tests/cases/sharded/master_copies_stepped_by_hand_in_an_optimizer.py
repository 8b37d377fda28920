"""An optimizer moves its float32 copies by the model's gradients itself, and writes them back.

expect: clean
cell: label_loss, model.labels.* = applied | unknown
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


class MasterSGD(torch.optim.Optimizer):
    def __init__(self, parameters):
        self.halves = list(parameters)
        super().__init__([p.detach().float().requires_grad_() for p in self.halves], {})

    @torch.no_grad()
    def step(self):
        for p, master in zip(self.halves, self.param_groups[0]["params"]):
            master.add_(p.grad.float(), alpha=-0.1)
            p.copy_(master)


model = Net().bfloat16()
optimizer = MasterSGD(model.parameters())
for step in range(4):
    logits, depth = model(torch.randn(8, 6).to(model.labels.weight.dtype))
    label_loss = F.cross_entropy(logits.float(), torch.randint(3, (8,)))
    depth_loss = F.mse_loss(depth.float(), torch.randn(8, 1))
    model.zero_grad()
    (label_loss + depth_loss).backward()
    optimizer.step()
