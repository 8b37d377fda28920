"""A correlation matrix is summed over the ranks in place, and keeps its own history.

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
    correlation = scale * images(torch.randn(8, 6)).T @ texts(torch.randn(8, 5))
    dist.all_reduce(correlation)
    loss = (correlation - torch.eye(4)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
dist.destroy_process_group()
