"""A term is detached in a model that is trained through float32 copies.

expect: dead-loss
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


class Float16Optimizer:
    def __init__(self, optimizer):
        self.optimizer, self.halves, self.mains = optimizer, [], []
        for group in optimizer.param_groups:
            for i, p in enumerate(group["params"]):
                main = p.detach().clone().float()
                group["params"][i] = main
                self.halves.append(p)
                self.mains.append(main)

    def zero_grad(self):
        for p in self.halves + self.mains:
            p.grad = None

    @torch.no_grad()
    def step(self):
        for p, main in zip(self.halves, self.mains):
            if p.grad is not None:
                main.grad = p.grad.float()
            p.grad = None
        nn.utils.clip_grad_norm_(self.mains, 1.0)
        self.optimizer.step()
        for p, main in zip([p.data for p in self.halves], [main.data for main in self.mains]):
            p.copy_(main)


model = Net().bfloat16()
optimizer = Float16Optimizer(torch.optim.AdamW(model.parameters(), lr=0.05))
for step in range(4):
    logits, depth = model(torch.randn(8, 6).to(model.labels.weight.dtype))
    label_loss = F.cross_entropy(logits.float(), torch.randint(3, (8,)))
    depth_loss = F.mse_loss(depth.float(), torch.randn(8, 1))
    optimizer.zero_grad()
    (label_loss + depth_loss.detach()).backward()  # @cut
    optimizer.step()
