"""DDP programs, right and wrong, for two ranks. Each runs without the probe and with it, and leaves its report."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks_harness import run_all
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint


class TwoHeads(nn.Module):
    def __init__(self, as_dict=False):
        super().__init__()
        self.trunk = nn.Linear(4, 6)
        self.head = nn.Linear(6, 1)
        self.side = nn.Linear(6, 1)
        self.as_dict = as_dict

    def forward(self, x):
        hidden = torch.tanh(self.trunk(x))
        main = self.head(hidden)
        side = self.side(hidden.detach())  # side output
        return {"main": main, "side": side} if self.as_dict else (main, side)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.always = nn.Linear(4, 1)
        self.rare = nn.Linear(4, 1)

    def forward(self, x, is_rare=False):
        return self.always(x) + self.rare(x) if is_rare else self.always(x)


class Tied(nn.Module):
    def __init__(self, is_reentrant):
        super().__init__()
        self.stem = nn.Linear(4, 4)
        self.shared = nn.Linear(4, 4, bias=False)
        self.is_reentrant = is_reentrant

    def forward(self, x):
        hidden = checkpoint(self.shared, self.stem(x), use_reentrant=self.is_reentrant)  # lower
        return checkpoint(self.shared, hidden, use_reentrant=self.is_reentrant)  # upper


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.register_buffer("scale", torch.ones(4))

    def forward(self, x):
        return self.layer(x) * self.scale  # saves the buffer


def batch():
    return torch.randn(5, 4) + dist.get_rank()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.05)


def two_losses(model):
    main, side = model(batch())
    main_loss = F.mse_loss(main, torch.ones(5, 1))
    side_loss = F.mse_loss(side, torch.zeros(5, 1))
    return main_loss + side_loss


def train(model, optimizer, compute=lambda model: model(batch()).square().mean(), **clearing):
    for _ in range(3):
        optimizer.zero_grad(**clearing)
        loss = compute(model)
        loss.backward()
        optimizer.step()
    return model


def healthy():
    model = DistributedDataParallel(TwoHeads())
    return train(model, sgd(model), two_losses)


def healthy_bucket_views():
    model = DistributedDataParallel(TwoHeads(), gradient_as_bucket_view=True)
    return train(model, sgd(model), two_losses, set_to_none=False)


def healthy_static_graph():
    model = DistributedDataParallel(TwoHeads(), static_graph=True)
    return train(model, sgd(model), two_losses)


def healthy_find_unused():
    model = DistributedDataParallel(TwoHeads(), find_unused_parameters=True)
    return train(model, sgd(model), two_losses)


def healthy_sharded_optimizer():
    model = DistributedDataParallel(TwoHeads())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.05)
    return train(model, optimizer, two_losses)


def healthy_accumulation():
    model = DistributedDataParallel(TwoHeads())
    optimizer = sgd(model)
    for _ in range(3):
        with model.no_sync():
            two_losses(model).backward()
        two_losses(model).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            model(batch())
    return model


def branch_taken_on_one_rank():
    model = DistributedDataParallel(Branching(), find_unused_parameters=True)
    return train(model, sgd(model), lambda model: model(batch(), dist.get_rank() == 0).square().mean())


def branch_taken_only_under_no_sync():
    model = DistributedDataParallel(Branching(), find_unused_parameters=True)
    optimizer = sgd(model)
    for _ in range(3):
        with model.no_sync():
            model(batch(), True).square().mean().backward()
        model(batch()).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def averaged_by_hand():
    model = DistributedDataParallel(TwoHeads())
    optimizer = sgd(model)
    for _ in range(3):
        optimizer.zero_grad()
        with model.no_sync():
            two_losses(model).backward()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
        optimizer.step()
    return model


def penalty_before_the_forward():
    model = DistributedDataParallel(nn.Linear(4, 1))
    optimizer = sgd(model)
    for _ in range(3):
        optimizer.zero_grad()
        model.module.weight.abs().sum().backward()
        model(batch()).square().mean().backward()
        optimizer.step()
    return model


def two_forwards_one_backward():
    model = DistributedDataParallel(nn.Linear(4, 1))
    return train(model, sgd(model), lambda model: (model(batch()) - model.module(batch())).square().mean())


def wrappers_forward_called_directly():
    model = DistributedDataParallel(nn.Linear(4, 1))
    return train(model, sgd(model), lambda model: model.forward(batch()).square().mean())


def one_backward_for_each_head():
    model = DistributedDataParallel(TwoHeads())
    optimizer = sgd(model)
    for _ in range(3):
        optimizer.zero_grad()
        main, side = model(batch())
        main.mean().backward()
        side.mean().backward()
        optimizer.step()
    return model


def no_sync_forward_after_the_synchronising_one():
    model = DistributedDataParallel(nn.Linear(4, 1))
    optimizer = sgd(model)
    for _ in range(3):
        optimizer.zero_grad()
        first = model(batch())
        with model.no_sync():
            second = model(batch())
        (first * second).mean().backward()
        optimizer.step()
    return model


def compiled_around_the_wrapper():
    model = torch.compile(DistributedDataParallel(TwoHeads()), backend="eager")
    return train(model, sgd(model), two_losses)


def backward_inside_the_forward():
    """As Lightning's manual optimization has it: the step runs inside DDP's forward, and arms the reducer itself."""

    class Manual(nn.Linear):
        def forward(self, x):
            optimizer.zero_grad()
            loss = super().forward(x).square().mean()
            model.reducer.prepare_for_backward([])
            loss.backward()
            optimizer.step()

    model = DistributedDataParallel(Manual(4, 1))
    optimizer = sgd(model)
    with model.no_sync():
        for _ in range(3):
            model(batch())
    return model


def checkpoint_not_reentrant():
    model = DistributedDataParallel(Tied(False))
    return train(model, sgd(model))


def only_no_sync():
    model = DistributedDataParallel(TwoHeads())
    optimizer = sgd(model)
    for _ in range(3):
        optimizer.zero_grad()
        with model.no_sync():
            loss = sum(model(batch())).mean()  # forward under no_sync
        loss.backward()
        optimizer.step()  # step after no_sync
    return model


def through_module():
    model = DistributedDataParallel(TwoHeads())
    return train(model, sgd(model), lambda model: sum(model.module(batch())).mean())  # past the wrapper


def second_backward_after_the_average():
    model = DistributedDataParallel(nn.Linear(4, 1))
    optimizer = sgd(model)
    for _ in range(3):
        optimizer.zero_grad()
        prediction = model(batch())
        prediction.mean().backward(retain_graph=True)  # is averaged
        prediction.square().mean().backward()  # comes too late
        optimizer.step()
    return model


def output_left_out():
    model = DistributedDataParallel(TwoHeads(as_dict=True))
    optimizer = sgd(model)
    for _ in range(3):
        outputs = model(batch())  # next forward
        optimizer.zero_grad()
        outputs["main"].mean().backward()
        optimizer.step()


def layer_never_called():
    model = DistributedDataParallel(Branching())
    train(model, sgd(model))


def checkpointed_twice():
    model = DistributedDataParallel(Tied(True))
    train(model, sgd(model))


def two_backwards():
    model = DistributedDataParallel(Branching())
    prediction = model(batch())
    prediction.mean().backward(retain_graph=True)  # first backward
    prediction.square().mean().backward()  # second backward


def buffer_broadcast():
    model = DistributedDataParallel(Scaled())
    first = model(batch())
    second = model(batch())  # broadcasts
    (first - second).square().mean().backward()
    return model


run_all(
    healthy,
    healthy_bucket_views,
    healthy_static_graph,
    healthy_find_unused,
    healthy_sharded_optimizer,
    healthy_accumulation,
    branch_taken_on_one_rank,
    branch_taken_only_under_no_sync,
    averaged_by_hand,
    penalty_before_the_forward,
    two_forwards_one_backward,
    wrappers_forward_called_directly,
    one_backward_for_each_head,
    no_sync_forward_after_the_synchronising_one,
    compiled_around_the_wrapper,
    backward_inside_the_forward,
    checkpoint_not_reentrant,
    only_no_sync,
    through_module,
    second_backward_after_the_average,
    output_left_out,
    layer_never_called,
    checkpointed_twice,
    two_backwards,
    buffer_broadcast,
)
