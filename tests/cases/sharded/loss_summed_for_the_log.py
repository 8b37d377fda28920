"""The loss and a count are summed over the ranks in place.

expect: clean
cell: loss, images.* = applied
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)

images, texts = nn.Linear(6, 4), nn.Linear(5, 4)
scale = nn.Parameter(torch.ones(()))
optimizer = torch.optim.SGD([*images.parameters(), *texts.parameters(), scale], lr=0.1)


for step in range(3):
    count = torch.tensor(8.0)
    dist.all_reduce(count)
    loss = (scale * images(torch.randn(8, 6)) - texts(torch.randn(8, 5))).square().sum() / count
    optimizer.zero_grad()
    loss.backward()
    dist.all_reduce(loss)
    dist.broadcast(loss, 0)
    optimizer.step()
dist.destroy_process_group()
