"""Each rank gets its shard of the flat gradient, steps on that, and gathers the weights.

expect: clean
cell: label_loss, model.labels.* = applied
cell: label_loss, model.depth.* = none
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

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
sizes = [p.numel() for p in model.parameters()]
flat = torch.cat([p.detach().flatten() for p in model.parameters()])
shard = nn.Parameter(flat.chunk(dist.get_world_size())[dist.get_rank()].clone())
optimizer = torch.optim.Adam([shard], lr=0.01)
for step in range(4):
    logits, depth = model(torch.randn(8, 6).to(model.labels.weight.dtype))
    label_loss = F.cross_entropy(logits.float(), torch.randint(3, (8,)))
    depth_loss = F.mse_loss(depth.float(), torch.randn(8, 1))
    model.zero_grad()
    (label_loss + depth_loss).backward()
    shard.grad = torch.empty_like(shard)
    dist.reduce_scatter_tensor(shard.grad, torch.cat([p.grad.flatten() for p in model.parameters()]))
    optimizer.step()
    dist.all_gather_into_tensor(flat, shard.detach())
    for p, piece in zip(model.parameters(), flat.split(sizes)):
        p.data.copy_(piece.view_as(p))
dist.destroy_process_group()
