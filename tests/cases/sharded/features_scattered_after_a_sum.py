"""reduce_scatter_tensor gives each rank its rows of a sum, without their history.

expect: dead-loss
help: reduce_scatter
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 8), nn.Tanh())
        self.labels, self.depth = nn.Linear(8, 3), nn.Linear(8, 1)

    def forward(self, x):
        hidden = self.body(x)
        return self.labels(hidden), self.depth(hidden)


model = Net()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(3):
    logits, depth = model(torch.randn(8, 6))
    rows = torch.empty(8, 1)
    with torch.no_grad():
        dist.reduce_scatter_tensor(rows, depth)  # @cause
    depth_loss = rows.square().mean()
    optimizer.zero_grad()
    (F.cross_entropy(logits, torch.randint(3, (8,))) + depth_loss).backward()
    optimizer.step()
dist.destroy_process_group()
