"""The target network is a frozen submodule that follows the online one by a moving average.

expect: clean
reaches: forward_loss -> model.online.*, model.predictor.*
applied: optimizer <- forward_loss, reverse_loss
"""

import copy

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Byol(nn.Module):
    def __init__(self):
        super().__init__()
        self.online = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.ReLU(), nn.Linear(6, 3))
        self.predictor = nn.Linear(3, 3)
        self.target = copy.deepcopy(self.online).requires_grad_(False)

    def distance(self, view, other):
        return 2 - 2 * F.cosine_similarity(self.predictor(self.online(view)), self.target(other).detach())

    def forward(self, first, second):
        forward_loss = self.distance(first, second)
        reverse_loss = self.distance(second, first)
        return (forward_loss + reverse_loss).mean()


model = Byol()
optimizer = torch.optim.Adam(model.parameters())

for step in range(4):
    x = torch.randn(6, 4)
    loss = model(x + 0.1 * torch.randn(6, 4), x + 0.1 * torch.randn(6, 4))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    for slow, fast in zip(model.target.parameters(), model.online.parameters()):
        slow.data = 0.99 * slow.data + 0.01 * fast.data
