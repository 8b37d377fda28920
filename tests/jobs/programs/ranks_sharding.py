"""Programs for two ranks in which a shard, a copy or another rank gets the gradient."""

import functools
import warnings

import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks_harness import run_all
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer, _apply_optimizer_in_backward
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe, ScheduleInterleavedZeroBubble
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

warnings.simplefilter("ignore")
PROGRAMS = []


def program(function):
    PROGRAMS.append(function)
    return function


def variant(function, name, options=None, **arguments):
    partial = functools.partial(function, **arguments)
    partial.__name__, partial.options = name, options or {}
    PROGRAMS.append(partial)


class Net(nn.Module):
    def __init__(self, recomputes=False):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(2))
        self.head = nn.Linear(4, 2)
        self.side = nn.Linear(4, 2)
        self.recomputes = recomputes

    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.recomputes else block(x)
        return self.head(x), self.side(x.detach())


def backward(model, uses_side=True, spoils_side=False, shift=None):
    main, side = model(torch.randn(5, 4) + (dist.get_rank() if shift is None else shift))
    main_loss = F.mse_loss(main.float(), torch.ones(5, 2))
    distance = (side.float() * float(not spoils_side)).square().sum(1).sqrt()
    side_loss = distance.mean()
    loss = main_loss + side_loss if uses_side else main_loss
    loss.backward()


def train(model, optimizer=None, clears=True, uses_side=True, spoiler=None, shift=None):
    """On the rank `spoiler`, the second backward makes a NaN that reaches only the side head."""
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr=0.01)
    for step in range(3):
        backward(model, uses_side, (dist.get_rank(), step) == (spoiler, 1), shift)
        optimizer.step()
        if clears:
            optimizer.zero_grad()
    return model


# FullyShardedDataParallel


def flat(originals=True, recomputes=False, freezes=False, precision=None, **training):
    net = Net(recomputes)
    net.blocks[1][0].requires_grad_(not freezes)
    net.side.bias.requires_grad_(not freezes)
    model = FullyShardedDataParallel(
        net,
        use_orig_params=originals,
        auto_wrap_policy=ModuleWrapPolicy([nn.Sequential]),
        mixed_precision=precision,
        device_id=torch.device("cpu"),
    )
    return train(model, **training)


variant(flat, "flat_originals")
variant(flat, "flat_checkpointed", {"deep": True, "measure": True}, recomputes=True)
variant(flat, "flat_mixed_precision", precision=MixedPrecision(param_dtype=torch.bfloat16))
variant(flat, "flat_partly_frozen", freezes=True)
variant(flat, "flat_originals_never_cleared", clears=False)
variant(flat, "flat_originals_side_left_out", uses_side=False)
variant(flat, "flat_nan", spoiler=0)
variant(flat, "flat_alone", originals=False)
variant(flat, "flat_alone_never_cleared", originals=False, clears=False)
variant(flat, "flat_alone_side_left_out", originals=False, uses_side=False)


# Other ways to shard


def split(model):
    plan = {"blocks.0.0": ColwiseParallel(), "blocks.1.0": RowwiseParallel()}
    return parallelize_module(model, init_device_mesh("cpu", (2,)), plan)


@program
def tensor_parallel():
    model = split(Net())
    return train(model, shift=0)


def built_too_early(shard):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    shard(model)
    return train(model, optimizer, shift=0)


variant(built_too_early, "built_before_splitting", shard=split)


def zero(clears=True):
    model = DistributedDataParallel(Net())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
    return train(model, optimizer, clears)


variant(zero, "zero")
variant(zero, "zero_never_cleared", clears=False)


class Partitioned:
    """Each rank keeps a master copy of every other parameter, and gets only their gradients."""

    def __init__(self, parameters):
        self.parameters = list(parameters)
        self.own = self.parameters[dist.get_rank() :: 2]
        self.master = torch.cat([p.detach().flatten() for p in self.own]).requires_grad_()
        self.inner = torch.optim.Adam([self.master], lr=0.01)

    @torch.no_grad()
    def step(self):
        for number, p in enumerate(self.parameters):
            dist.reduce(p.grad, number % 2)
        self.master.grad = torch.cat([p.grad.flatten() for p in self.own])
        self.inner.step()
        for p, piece in zip(self.own, self.master.split([p.numel() for p in self.own]), strict=True):
            p.copy_(piece.view_as(p))
        for number, p in enumerate(self.parameters):
            dist.broadcast(p, number % 2)

    def zero_grad(self):
        for p in self.parameters:
            p.grad = None


@program
def partitioned():
    model = Net()
    return train(model, Partitioned(model.parameters()))


@program
def steps_in_hooks_of_shards():
    model = Net()
    for part in (*model.blocks, model):
        fully_shard(part)
    optimizers = {p: torch.optim.SGD([p], lr=0.1) for p in model.parameters()}

    def update(p):
        optimizers[p].step()
        optimizers[p].zero_grad()

    for p in model.parameters():
        p.register_post_accumulate_grad_hook(update)
    for _ in range(3):
        backward(model)
    return model


@program
def steps_inside_ddp():
    net = Net()
    _apply_optimizer_in_backward(torch.optim.SGD, net.parameters(), {"lr": 0.1})
    model = DistributedDataParallel(net)
    for _ in range(4):
        backward(model)
    return model


@program
def steps_fused_into_ddp():
    model = DistributedDataParallel(Net())
    model._register_fused_optim(torch.optim.SGD, 0.1)
    for _ in range(4):
        backward(model)
        model.zero_grad()
    return model


# Pipelines


def scheduled(stages):
    model = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(stages))
    cpu = torch.device("cpu")
    own = [PipelineStage(part, 2 * number + dist.get_rank(), 2 * stages, cpu) for number, part in enumerate(model)]
    if stages == 1:
        schedule = ScheduleGPipe(own[0], n_microbatches=2, loss_fn=F.mse_loss)
    else:
        schedule = ScheduleInterleavedZeroBubble(own, n_microbatches=4, loss_fn=F.mse_loss)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.use_deterministic_algorithms(True)  # the dry run for shapes then reads NaN from its empty buffers
    for _ in range(3):
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            schedule.step(torch.randn(8, 4))
        else:
            schedule.step(target=torch.ones(8, 4))
        optimizer.step()
    torch.use_deterministic_algorithms(False)
    return model


variant(scheduled, "pipeline", {"deep": True}, stages=1)
variant(scheduled, "pipeline_without_bubbles", stages=2)


@program
def pipeline_nan():
    model = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(2):
        optimizer.zero_grad()
        buffer = torch.empty(5, 4)
        if dist.get_rank() == 0:
            sent = model(torch.randn(5, 4))
            dist.send(sent.detach(), 1)
            dist.recv(buffer, 1)
            sent.backward(buffer)
        else:
            dist.recv(buffer, 0)
            distance = (model(buffer.requires_grad_()) * (1 - step)).square().sum(1).sqrt()
            distance.mean().backward()
            dist.send(buffer.grad, 0)
        optimizer.step()
    return model


# NaN and drift


@program
def ddp_nan():
    model = DistributedDataParallel(Net())
    return train(model, spoiler=1)


@program
def fsdp_nan():
    model = fully_shard(Net())
    return train(model, spoiler=1)


def averaged_by_hand(skips_side=False, starts_apart=False, spoiler=None):
    torch.manual_seed(dist.get_rank() * starts_apart)
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def average():
        for name, p in model.named_parameters():
            if not (skips_side and name.startswith("side")):
                dist.all_reduce(p.grad)

    for step in range(3):
        backward(model, spoils_side=(dist.get_rank(), step) == (spoiler, 2))
        average()
        optimizer.step()
        optimizer.zero_grad()
    return model


variant(averaged_by_hand, "averaged")
variant(averaged_by_hand, "averaged_nan", spoiler=1)
variant(averaged_by_hand, "averaged_but_for_side", skips_side=True)
variant(averaged_by_hand, "averaged_from_different_starts", starts_apart=True)


# Collectives in a loss


def into_one_tensor(features):
    everyones = torch.empty(2 * len(features), 2)
    dist.all_gather_into_tensor(everyones, features)
    return everyones


@torch.no_grad()
def without_gradients(features):
    pieces = [torch.empty_like(features) for _ in range(2)]
    dist.all_gather(pieces, features)
    return torch.cat(pieces)


def exchanged(features):
    received = torch.empty_like(features)
    dist.all_to_all_single(received, features)
    return received


def differentiable(features):
    import torch.distributed.nn.functional as dist_nn

    return torch.cat(dist_nn.all_gather(features))


def contrast(gather):
    model = DistributedDataParallel(nn.Linear(4, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        features = model(torch.randn(4, 4) + dist.get_rank())
        spread_loss = gather(features).var()
        size_loss = features.square().mean()
        optimizer.zero_grad()
        (spread_loss + size_loss).backward()
        optimizer.step()
    return model


for way in (into_one_tensor, without_gradients, exchanged, differentiable):
    variant(contrast, way.__name__, gather=way)

run_all(*PROGRAMS)
