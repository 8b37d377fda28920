"""The functional collective has a gradient.

needs: torch 2.13
expect: clean
cell: loss, images.* = applied
"""

import os

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)

images, texts = nn.Linear(6, 4), nn.Linear(5, 4)
scale = nn.Parameter(torch.ones(()))
optimizer = torch.optim.SGD([*images.parameters(), *texts.parameters(), scale], lr=0.1)


def gather(features):
    return collectives.all_gather_tensor(features, 0, dist.group.WORLD)


for step in range(3):
    image_features, text_features = images(torch.randn(8, 6)), texts(torch.randn(8, 5))
    logits = scale * gather(image_features) @ gather(text_features).T
    loss = F.cross_entropy(logits, torch.arange(len(logits)))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
dist.destroy_process_group()
