"""A sharded model has a frozen layer, a tied head, accumulation and bfloat16.

expect: clean
applied: optimizer <- loss
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

torch.manual_seed(0)
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)

model = nn.Sequential(nn.Embedding(5, 8), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 5, bias=False))
model[3].weight = model[0].weight
model[1].requires_grad_(False)
fully_shard(model[1], mp_policy=MixedPrecisionPolicy(torch.bfloat16))
fully_shard(model, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
for step in range(6):
    model.set_requires_gradient_sync(step % 2 == 1)
    loss = F.cross_entropy(model(torch.randint(5, (8,))), torch.randint(5, (8,)))
    loss.backward()
    if step % 2:
        optimizer.step()
        optimizer.zero_grad()
dist.destroy_process_group()
