"""A wrapper steps the inner optimizer and now and then pulls the weights back towards slow copies.

expect: clean
reaches: loss -> model.*
applied: optimizer <- loss
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Lookahead(torch.optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups, inner.defaults)
        self.inner, self.count = inner, 0
        self.slow = [p.detach().clone() for p in inner.param_groups[0]["params"]]

    def step(self):
        self.inner.step()
        self.count += 1
        if self.count % 2 == 0:
            for slow, fast in zip(self.slow, self.param_groups[0]["params"]):
                slow.lerp_(fast.data, 0.5)
                fast.data.copy_(slow)


model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1))
optimizer = Lookahead(torch.optim.Adam(model.parameters()))

for step in range(5):
    loss = F.mse_loss(model(torch.randn(5, 4)), torch.randn(5, 1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
