"""Hooks add each gradient to a bucket, over two batches, and a collective brings the new weights back.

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


class BucketOptimizer:
    def __init__(self, parameters):
        parameters = list(parameters)
        sizes = [p.numel() for p in parameters]
        self.weights = torch.cat([p.detach().flatten() for p in parameters])
        self.master = self.weights.float().requires_grad_()
        self.bucket = torch.zeros_like(self.master)
        self.inner = torch.optim.Adam([self.master], lr=0.05)
        for p, piece, slot in zip(parameters, self.weights.split(sizes), self.bucket.split(sizes)):
            p.data = piece.view_as(p)
            p.main_grad = slot.view_as(p)
            p.register_post_accumulate_grad_hook(self.collect)

    def collect(self, p):
        p.main_grad.add_(p.grad.data)
        p.grad = None

    def step(self):
        dist.all_reduce(self.bucket)
        self.master.grad = self.bucket.clone()
        self.inner.step()
        dist.all_gather_into_tensor(self.weights, self.master.detach().bfloat16())

    def zero_grad(self):
        self.bucket.zero_()


model = Net().bfloat16()
optimizer = BucketOptimizer(model.parameters())
for step in range(8):
    logits, depth = model(torch.randn(8, 6).to(model.labels.weight.dtype))
    label_loss = F.cross_entropy(logits.float(), torch.randint(3, (8,)))
    depth_loss = F.mse_loss(depth.float(), torch.randn(8, 1))
    (label_loss + depth_loss).backward()
    if step % 2:
        optimizer.step()
        optimizer.zero_grad()
dist.destroy_process_group()
