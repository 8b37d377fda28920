"""FSDP2 programs for two ranks. Each runs without the probe and with it, and leaves its report."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks_harness import run_all
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint


class Net(nn.Module):
    def __init__(self, recomputes):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(2))
        self.head = nn.Linear(4, 2)
        self.side = nn.Linear(4, 2)
        self.recomputes = recomputes

    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.recomputes else block(x)
        return self.head(x), self.side(x.detach())


def sharded(recomputes=False, **options):
    net, mesh = Net(recomputes), init_device_mesh("cpu", (2,))
    for block in net.blocks:
        fully_shard(block, mesh=mesh, **options)
    return fully_shard(net, mesh=mesh, **options)


def backward(model, uses_side=True):
    main, side = model(torch.randn(5, 4) + dist.get_rank())
    main_loss = F.mse_loss(main.float(), torch.ones(5, 2))
    side_loss = F.mse_loss(side.float(), torch.zeros(5, 2))
    loss = main_loss + side_loss if uses_side else main_loss
    loss.backward()


def train(model, clears=True, uses_side=True):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for _ in range(3):
        backward(model, uses_side)
        optimizer.step()
        if clears:
            optimizer.zero_grad()
    return model


def healthy():
    model = sharded()
    return train(model)


def healthy_kept_whole():
    model = sharded(reshard_after_forward=False)
    return train(model)


def healthy_mixed_precision():
    model = sharded(mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32))
    return train(model)


def healthy_checkpointed():
    model = sharded(recomputes=True)
    return train(model)


def healthy_accumulation():
    model = sharded()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for _ in range(3):
        for is_last in (False, True):
            model.set_requires_gradient_sync(is_last)
            backward(model)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return model


def healthy_with_every_option():
    model = sharded()
    return train(model)


healthy_with_every_option.options = {"measure": True, "deep": True}


def never_cleared():
    model = sharded()
    return train(model, clears=False)


def side_left_out():
    model = sharded()
    return train(model, uses_side=False)


run_all(
    healthy,
    healthy_kept_whole,
    healthy_mixed_precision,
    healthy_checkpointed,
    healthy_accumulation,
    never_cleared,
    side_left_out,
    healthy_with_every_option,
)
