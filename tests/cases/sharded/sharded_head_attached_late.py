"""A head is replaced and sharded after the optimizer was built.

expect: unowned-parameter | unreached-parameter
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


model = Net()
del model.depth
fully_shard(model.body)
fully_shard(model.labels)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
model.depth = fully_shard(nn.Linear(8, 1))
fully_shard(model)
for step in range(4):
    logits, depth = model(torch.randn(8, 6).to(model.labels.weight.dtype))
    label_loss = F.cross_entropy(logits.float(), torch.randint(3, (8,)))
    depth_loss = F.mse_loss(depth.float(), torch.randn(8, 1))
    model.zero_grad()
    (label_loss + depth_loss).backward()
    optimizer.step()
dist.destroy_process_group()
