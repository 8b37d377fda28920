"""torch.compile wraps a sharded model, one of whose heads no loss uses.

expect: unreached-parameter
parameters: *depth.*
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard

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
fully_shard(net.body)
fully_shard(net)
model = torch.compile(net, backend="aot_eager")
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for step in range(3):
    logits, depth = model(torch.randn(8, 6))
    label_loss = F.cross_entropy(logits, torch.randint(3, (8,)))
    optimizer.zero_grad()
    label_loss.backward()
    optimizer.step()
dist.destroy_process_group()
