"""One process holds both stages of an interleaved schedule.

needs: torch 2.13
expect: clean
cell: *, front.* = applied | unknown
cell: *, back.* = applied
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleLoopedBFS

torch.manual_seed(0)
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)

front, back = nn.Sequential(nn.Linear(6, 8), nn.Tanh()), nn.Linear(8, 2)
stages = [PipelineStage(part, number, 2 * dist.get_world_size(), torch.device("cpu")) for number, part in enumerate((front, back))]
schedule = ScheduleLoopedBFS(stages, 2, loss_fn=F.mse_loss)
optimizer = torch.optim.SGD([*front.parameters(), *back.parameters()], lr=0.1)
for step in range(3):
    optimizer.zero_grad()
    schedule.step(torch.randn(8, 6), target=torch.randn(8, 2))
    optimizer.step()
dist.destroy_process_group()
