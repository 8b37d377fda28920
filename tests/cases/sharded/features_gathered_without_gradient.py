r"""all_gather fills tensors that have no history, so the contrastive term is a constant.

source: https://github.com/HobbitLong/SupContrast/issues/26
expect: dead-loss
losses: contrastive_loss
help: distributed\.nn|dist\.nn|_functional_collectives
"""

import os

import torch
import torch.distributed as dist
import torch.distributed.nn
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)

encoder, classifier = nn.Sequential(nn.Linear(6, 8), nn.Tanh()), nn.Linear(8, 3)
optimizer = torch.optim.Adam([*encoder.parameters(), *classifier.parameters()], lr=1e-2)


def from_all_ranks(features):
    pieces = [torch.zeros_like(features) for _ in range(dist.get_world_size())]
    dist.all_gather(pieces, features)  # @cut
    return torch.cat(pieces)


for step in range(3):
    x, y = torch.randn(8, 6), torch.randint(3, (8,))
    first, second = encoder(x), encoder(x + 0.1 * torch.randn(8, 6))
    similarity = from_all_ranks(first) @ from_all_ranks(second).T
    contrastive_loss = F.cross_entropy(similarity, torch.arange(len(similarity)))
    label_loss = F.cross_entropy(classifier(first), y)
    optimizer.zero_grad()
    (label_loss + contrastive_loss).backward()
    optimizer.step()

dist.destroy_process_group()
