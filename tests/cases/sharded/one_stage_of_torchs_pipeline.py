"""A schedule runs a single stage over four microbatches, with a loss of two terms.

expect: clean
cell: fit, model.* = applied
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

torch.manual_seed(0)
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)


def criterion(output, target):
    fit = F.mse_loss(output, target)
    size = output.abs().mean()
    return fit + 0.1 * size


model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 2))
schedule = ScheduleGPipe(PipelineStage(model, 0, dist.get_world_size(), torch.device("cpu")), 4, loss_fn=criterion)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(3):
    optimizer.zero_grad()
    schedule.step(torch.randn(8, 6), target=torch.randn(8, 2))
    optimizer.step()
dist.destroy_process_group()
