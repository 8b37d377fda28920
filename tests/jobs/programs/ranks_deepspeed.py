"""DeepSpeed programs for two ranks on the CPU. Each runs without the probe and with it, and leaves its report."""

import functools
import os

os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK=os.environ["RANK"], WORLD_SIZE="2", LOCAL_SIZE="2")

import deepspeed
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks_harness import run_all
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh())
        self.head = nn.Linear(8, 2)
        self.side = nn.Linear(8, 2)

    def forward(self, x):
        hidden = self.body(x)
        return self.head(hidden), self.side(hidden.detach())


def train(stage, dtype, accumulation=1, spoiler=None, detaches=False):
    model = Net()
    config = {
        "train_micro_batch_size_per_gpu": 5,
        "gradient_accumulation_steps": accumulation,
        "gradient_clipping": 1.0,
        "bf16": {"enabled": dtype is torch.bfloat16},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000, "stage3_param_persistence_threshold": 4},
    }
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    for step in range(4 * accumulation):
        main, side = engine((torch.randn(5, 4) + dist.get_rank()).to(dtype))
        main_loss = F.mse_loss(main.float(), torch.ones(5, 2))
        present = float((dist.get_rank(), step) != (spoiler, 3))
        distance = (side.float() * present).square().sum(1).sqrt()
        side_loss = distance.mean().detach() if detaches else distance.mean()
        engine.backward(main_loss + side_loss)
        engine.step()
    return nn.ParameterList(getattr(p, "ds_tensor", p).detach() for p in model.parameters())


def variant(name, **arguments):
    program = functools.partial(train, **arguments)
    program.__name__ = name
    return program


programs = []
for stage in range(4):
    programs += [
        variant(f"stage_{stage}_float32", stage=stage, dtype=torch.float32),
        variant(f"stage_{stage}_bfloat16", stage=stage, dtype=torch.bfloat16, accumulation=2),
        variant(f"stage_{stage}_nan", stage=stage, dtype=torch.float32, spoiler=1),
        variant(f"stage_{stage}_detached", stage=stage, dtype=torch.float32, detaches=True),
    ]
run_all(*programs)
