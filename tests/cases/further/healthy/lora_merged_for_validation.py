"""Adapters train on a frozen base, and are merged into it through .data for each validation.

expect: clean
reaches: loss -> model.*.down, model.*.up
applied: optimizer <- loss
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.down = nn.Parameter(torch.randn(2, base.in_features))
        self.up = nn.Parameter(torch.zeros(base.out_features, 2))

    def forward(self, x):
        return self.base(x) + x @ self.down.T @ self.up.T if self.training else self.base(x)

    def train(self, mode=True):
        if mode != self.training:
            self.base.weight.data += (-1 if mode else 1) * (self.up @ self.down)
        return super().train(mode)


model = nn.Sequential(Adapted(nn.Linear(4, 6)), nn.Tanh(), Adapted(nn.Linear(6, 3)))
optimizer = torch.optim.AdamW(model.parameters())

for step in range(4):
    model.train()
    loss = F.cross_entropy(model(torch.randn(5, 4)), torch.randint(3, (5,)))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    model.eval()
    with torch.no_grad():
        print(model(torch.randn(5, 4)).argmax(1))
