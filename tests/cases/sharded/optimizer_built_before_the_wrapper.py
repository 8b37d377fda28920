"""FullyShardedDataParallel flattens the parameters after the optimizer took them.

expect: unreached-parameter | unowned-parameter
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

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


net = Net()
optimizer = torch.optim.AdamW(net.parameters(), lr=0.01)
model = FullyShardedDataParallel(net, device_id=torch.device("cpu"))
for step in range(4):
    logits, depth = model(torch.randn(8, 6))
    loss = F.cross_entropy(logits, torch.randint(3, (8,))) + depth.square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
dist.destroy_process_group()
