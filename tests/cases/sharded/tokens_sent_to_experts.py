"""all_to_all_single takes the tokens to their experts, and drops the gradient.

expect: unreached-parameter
parameters: front.*
help: all_to_all_single
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)

front = nn.Sequential(nn.Linear(6, 8), nn.Tanh())
middle = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
back = nn.Linear(8, 3)
optimizer = torch.optim.SGD([*front.parameters(), *middle.parameters(), *back.parameters()], lr=0.1)
for step in range(3):
    tokens = front(torch.randn(8, 6))
    received = torch.empty_like(tokens)
    dist.all_to_all_single(received, tokens)  # @cut
    loss = F.cross_entropy(back(middle(received)), torch.randint(3, (8,)))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
dist.destroy_process_group()
