"""An optimizer's own step fetches the model's gradients, steps as its parent class does, and writes back.

expect: clean
cell: label_loss, model.labels.* = applied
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


class MasterAdam(torch.optim.Adam):
    def __init__(self, parameters):
        self.halves = list(parameters)
        self.masters = [p.detach().float().requires_grad_() for p in self.halves]
        super().__init__(self.masters, lr=0.05)

    @torch.no_grad()
    def step(self):
        for p, master in zip(self.halves, self.masters):
            master.grad = p.grad.float()
        super().step()
        for p, master in zip(self.halves, self.masters):
            p.copy_(master)


model = Net().bfloat16()
optimizer = MasterAdam(model.parameters())
for step in range(4):
    logits, depth = model(torch.randn(8, 6).to(model.labels.weight.dtype))
    label_loss = F.cross_entropy(logits.float(), torch.randint(3, (8,)))
    depth_loss = F.mse_loss(depth.float(), torch.randn(8, 1))
    model.zero_grad()
    (label_loss + depth_loss).backward()
    optimizer.step()
