"""Programs for two ranks in which a shard, a copy or another rank gets the gradient."""

import functools
import inspect
import warnings

import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks_harness import run_all
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe, ScheduleInterleavedZeroBubble
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from autograd_probe import load

warnings.simplefilter("ignore")
PROGRAMS = []


def program(function):
    PROGRAMS.append(function)
    return function


def variant(function, name, options=None, **arguments):
    partial = functools.partial(function, **arguments)
    partial.__name__, partial.options = name, options or {}
    PROGRAMS.append(partial)


class Block(nn.Sequential):
    def forward(self, x):
        return self[1](self[0](x))


class Net(nn.Module):
    def __init__(self, fault="", recomputes=False, block=Block):
        super().__init__()
        self.blocks = nn.ModuleList(block(nn.Linear(4, 4), nn.Tanh()) for _ in range(2))
        self.head = nn.Linear(4, 2)
        self.side = nn.Linear(4, 2)
        self.fault, self.recomputes = fault, recomputes

    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.recomputes else block(x)
        gate = self.head(x).sigmoid()
        if self.fault == "inplace":
            gate *= 2
        return gate, self.side(x.detach())


def backward(model, fault="", spoils_side=False, shift=None):
    main, side = model(torch.randn(5, 4) + (dist.get_rank() if shift is None else shift))
    main_loss = F.mse_loss(main.float(), torch.ones(5, 2))
    distance = (side.float() * float(not spoils_side)).square().sum(1).sqrt()
    side_loss = distance.mean()
    if fault == "detached":
        side_loss = side_loss.detach()
    loss = main_loss if fault == "left_out" else main_loss + side_loss
    loss.backward()


def weights_of(model, fault):
    return [p for name, p in model.named_parameters() if not (fault == "unowned" and "blocks.1" in name)]


def train(model, optimizer=None, fault="", shift=None):
    """With the fault `nan`, rank 1 makes one in its last backward, and only for the side head."""
    optimizer = optimizer or torch.optim.AdamW(weights_of(model, fault), lr=0.01)
    for step in range(3):
        backward(model, fault, (fault, dist.get_rank(), step) == ("nan", 1, 2), shift)
        optimizer.step()
        if fault != "uncleared":
            optimizer.zero_grad()
    return model


def with_each_fault(function, name, options=None, **arguments):
    for fault in ("", "detached", "left_out", "uncleared", "unowned", "inplace", "nan"):
        variant(function, f"{name}_{fault or 'healthy'}", options, fault=fault, **arguments)


def in_shards(net, compiles=False):
    for block in net.blocks:
        if compiles:
            block.compile(backend="aot_eager")
        fully_shard(block)
    return fully_shard(net)


def fsdp2(fault="", compiles=False, block=Block):
    model = in_shards(Net(fault, block=block), compiles)
    return train(model, fault=fault)


with_each_fault(fsdp2, "fsdp2")
with_each_fault(fsdp2, "fsdp2_deep", {"deep": True})
with_each_fault(fsdp2, "fsdp2_compiled", compiles=True)
variant(fsdp2, "fsdp2_no_graph", compiles=True, block=nn.Sequential)  # the compiler leaves torch's own forward alone


def fsdp1(fault="", originals=True, recomputes=False, freezes=False, precision=None):
    net = Net(fault, recomputes)
    net.blocks[1][0].requires_grad_(not freezes)
    net.side.bias.requires_grad_(not freezes)
    model = FullyShardedDataParallel(
        net,
        use_orig_params=originals,
        auto_wrap_policy=ModuleWrapPolicy([nn.Sequential]),
        mixed_precision=precision,
        device_id=torch.device("cpu"),
    )
    return train(model, fault=fault)


with_each_fault(fsdp1, "fsdp1")
with_each_fault(fsdp1, "fsdp1_flat", originals=False)
variant(fsdp1, "fsdp1_checkpointed", {"deep": True, "measure": True}, recomputes=True)
variant(fsdp1, "fsdp1_mixed_precision", precision=MixedPrecision(param_dtype=torch.bfloat16))
variant(fsdp1, "fsdp1_partly_frozen", freezes=True)


def split(model):
    plan = {"blocks.0.0": ColwiseParallel(), "blocks.1.0": RowwiseParallel()}
    return parallelize_module(model, init_device_mesh("cpu", (2,)), plan)


def tensor_parallel(fault):
    model = split(Net(fault))
    return train(model, fault=fault, shift=0)


with_each_fault(tensor_parallel, "tensor_parallel")


@program
def built_before_splitting():
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    split(model)
    return train(model, optimizer, shift=0)


def zero(fault):
    model = DistributedDataParallel(Net(fault), find_unused_parameters=True)
    optimizer = ZeroRedundancyOptimizer(weights_of(model, fault), torch.optim.Adam, lr=0.01)
    return train(model, optimizer, fault)


with_each_fault(zero, "zero")


class FlatShard:
    """As in ZeRO, each rank steps on a master copy of its half of the flattened weights."""

    def __init__(self, parameters):
        self.parameters = parameters
        self.weights = torch.cat([p.detach().flatten() for p in parameters])
        self.master = self.weights.chunk(2)[dist.get_rank()].clone().requires_grad_()
        self.inner = torch.optim.Adam([self.master], lr=0.01)

    @torch.no_grad()
    def step(self):
        gradients = torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in self.parameters])
        self.master.grad = torch.empty_like(self.master)
        dist.reduce_scatter_tensor(self.master.grad, gradients)
        self.inner.step()
        dist.all_gather_into_tensor(self.weights, self.master)
        for p, piece in zip(self.parameters, self.weights.split([p.numel() for p in self.parameters]), strict=True):
            p.copy_(piece.view_as(p))

    def zero_grad(self):
        for p in self.parameters:
            p.grad = None


def flat_master(fault):
    model = Net(fault)
    optimizer = FlatShard(weights_of(model, fault))
    return train(model, optimizer, fault)


with_each_fault(flat_master, "flat_master")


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


def hooks(fault):
    model = in_shards(Net(fault))
    optimizers = {p: torch.optim.SGD([p], lr=0.1) for p in weights_of(model, fault)}

    def update(p):
        optimizers[p].step()
        if fault != "uncleared":
            optimizers[p].zero_grad()

    for p in optimizers:
        p.register_post_accumulate_grad_hook(update)
    for step in range(3):
        backward(model, fault, (fault, dist.get_rank(), step) == ("nan", 1, 2))
    return model


with_each_fault(hooks, "hooks")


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
    return train(model, fault="nan")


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


def into_a_list(features):
    pieces = [torch.empty_like(features) for _ in range(2)]
    dist.all_gather(pieces, features)
    return torch.cat(pieces)


def with_own_piece(features):
    pieces = [torch.empty_like(features) for _ in range(2)]
    dist.all_gather(pieces, features)
    pieces[dist.get_rank()] = features
    return torch.cat(pieces)


def into_one_tensor(features):
    everyones = torch.empty(2 * len(features), 2)
    dist.all_gather_into_tensor(everyones, features.detach())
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


def repaired(gather):
    """Runs `contrast` with the edit that the probe gave for that way of gathering."""
    report = load(f"{gather.__name__}-{dist.get_rank()}.json")
    (change,) = report.findings[0].edits[0].changes
    lines, first = inspect.getsourcelines(gather)
    lines[change.line - first : change.end_line - first + 1] = [change.text]
    namespace = dict(globals())
    exec("".join(lines), namespace)
    return contrast(namespace[gather.__name__])


@program
def both_batches_on_each_rank():
    """What `contrast` is meant to compute with a gather, without any collective."""
    model = nn.Linear(4, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        x = torch.randn(4, 4)
        features = model(torch.cat([x, x + 1]))
        optimizer.zero_grad()
        (features.var() + features.square().mean()).backward()
        optimizer.step()
    return model


for way in (into_a_list, into_one_tensor, exchanged, without_gradients, with_own_piece):
    variant(contrast, way.__name__, gather=way)
for way in (into_a_list, into_one_tensor, exchanged):
    variant(repaired, f"{way.__name__}_repaired", gather=way)

run_all(*PROGRAMS)
