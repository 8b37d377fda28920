"""all_gather_into_tensor leaves the loss without any history.

expect: no-grad-path
help: dist_nn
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
features = encoder(torch.randn(8, 6))
everyones = features.new_empty(8 * dist.get_world_size(), 4)
dist.all_gather_into_tensor(everyones, features.detach())  # @cut
loss = F.cross_entropy(everyones @ everyones.T, torch.arange(len(everyones)))
try:
    loss.backward()
finally:
    dist.destroy_process_group()
