"""Keys and labels are gathered without gradients on purpose, and the queries keep theirs.

expect: clean
cell: loss, encoder.* = applied
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)

encoder = nn.Linear(6, 4)
optimizer = torch.optim.SGD(encoder.parameters(), lr=0.1)
pieces = [torch.empty(8, 4) for _ in range(dist.get_world_size())]
for step in range(3):
    queries, keys = encoder(torch.randn(8, 6)), encoder(torch.randn(8, 6))
    dist.all_gather(pieces, keys)
    loss = F.cross_entropy(queries @ torch.cat(pieces).T, torch.arange(8))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
dist.destroy_process_group()
