"""A `.grad` keeps a NaN while later backwards add to it. The origin is in the backward that put it there."""

import pytest
import torch
from scripts import source_at
from torch import nn
from torch.utils.checkpoint import checkpoint

from autograd_probe import probe


def steep(x):
    return (x * 0).sqrt().sum()


def steep_too(x):
    return (x * 0 + 1).acos().sum()


def gentle(x):
    return x.square().sum()


def setting():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 3))
    return net, torch.optim.SGD(net.parameters(), lr=0.1), torch.randn(4, 3)


def origin(p):
    (finding,) = [finding for finding in p.report.findings if finding.code == "nonfinite-gradient"]
    return source_at(finding, "origin") if len(finding.sites) > 1 else None


@pytest.mark.parametrize(
    "losses",
    [
        [steep, gentle, gentle],
        [gentle, steep, gentle],
        [gentle, gentle, steep],
        [steep, steep_too],
        [steep] + [gentle] * 300,
    ],
    ids=["first", "middle", "last", "twice", "first of many"],
)
def test_among_micro_batches(losses):
    net, optimizer, x = setting()
    with probe(log=None) as p:
        for loss in losses:
            loss(net(x)).backward()
        optimizer.step()
    assert "sqrt()" in origin(p)


def test_not_in_a_backward_that_was_cleared():
    net, optimizer, x = setting()
    with probe(log=None) as p:
        steep_too(net(x)).backward()
        optimizer.zero_grad()
        for loss in (gentle, steep, gentle):
            loss(net(x)).backward()
        optimizer.step()
    assert "sqrt()" in origin(p)


def test_in_a_cleared_backward_whose_gradients_were_copied_back():
    net, optimizer, x = setting()
    with probe(log=None) as p:
        steep(net(x)).backward()
        copies = [parameter.grad.clone() for parameter in net.parameters()]
        optimizer.zero_grad()
        gentle(net(x)).backward()
        for parameter, copy in zip(net.parameters(), copies, strict=True):
            parameter.grad += copy
        optimizer.step()
    assert "sqrt()" in origin(p)


def test_not_in_an_iteration_that_a_scaler_skipped():
    (net, optimizer, x), scaler = setting(), torch.amp.GradScaler("cpu")
    with probe(log=None) as p:
        scaler.scale(steep(net(x))).backward()
        scaler.step(optimizer)
        optimizer.zero_grad()
        gentle(net(x)).backward()
        net[0].weight.grad /= 0
        optimizer.step()
    assert origin(p) is None


def test_iterations_ago_for_a_slower_optimizer():
    (net, optimizer, x), (other, faster, _) = setting(), setting()
    with probe(log=None) as p:
        for loss in [steep] + [gentle] * 8:
            faster.zero_grad()
            loss(net(x)).backward()
            gentle(other(x)).backward()
            faster.step()
        optimizer.step()
    assert "sqrt()" in origin(p)


def test_not_in_a_checkpoint_that_was_handed_the_nan():
    net, optimizer, x = setting()
    with probe(log=None) as p:
        steep(checkpoint(net[1:], net[0](x), use_reentrant=True)).backward()
        optimizer.step()
    assert "sqrt()" in origin(p)


def test_inside_a_checkpoint():
    net, optimizer, x = setting()
    with probe(log=None) as p:
        checkpoint(lambda hidden: steep(net[1](hidden)), net[0](x), use_reentrant=True).backward()
        optimizer.step()
    assert "sqrt()" in origin(p)


def test_unknown_where_the_caller_passed_it_in():
    net, optimizer, x = setting()
    with probe(log=None) as p:
        net(x).backward(torch.full((4, 3), torch.nan))
        optimizer.step()
    assert origin(p) is None


@pytest.mark.parametrize("had_gradients", [False, True])
def test_not_in_a_layer_whose_bias_was_left_out(had_gradients):
    net, optimizer, x = setting()
    with probe(log=None) as p:
        if had_gradients:
            gentle(net(x)).backward()
        steep(net(x)).backward(inputs=[layer.weight for layer in net])
        optimizer.step()
    assert "sqrt()" in origin(p)


def test_not_in_a_dropped_batch_when_later_code_makes_the_nan():
    net, optimizer, x = setting()
    with probe(log=None) as p:
        steep(net(x)).backward()
        optimizer.zero_grad()
        gentle(net(x)).backward()
        net[0].weight.grad /= 0
        optimizer.step()
    assert origin(p) is None


def test_not_in_a_layer_whose_weight_has_a_hook():
    net, optimizer, x = setting()
    net[1].weight.register_hook(lambda grad: grad / 0)
    with probe(log=None) as p:
        gentle(net(x)).backward()
        optimizer.step()
    assert origin(p) is None


def test_in_a_modules_backward_hook():
    net, optimizer, x = setting()
    net[1].register_full_backward_hook(lambda module, given, taken: (given[0] / 0,))
    with probe(log=None) as p:
        gentle(net(x)).backward()
        optimizer.step()
    assert p.report.findings[0].message.endswith("it began in a backward hook of net.1")


def test_in_the_result_of_grad_that_was_used():
    net, optimizer, x = setting()
    with probe(log=None) as p:
        _, *used = [torch.autograd.grad(loss(net(x)), [*net.parameters()]) for loss in (steep_too, gentle, steep)]
        for parameter, one, other in zip(net.parameters(), *used, strict=True):
            parameter.grad = one + other
        optimizer.step()
    assert "sqrt()" in origin(p)


def test_in_the_result_of_grad_that_an_update_by_hand_takes():
    weight = torch.ones(3, requires_grad=True)
    with probe(log=None) as p:
        (grad,) = torch.autograd.grad(steep(weight), weight)
        with torch.no_grad():
            weight -= 0.1 * grad
    assert "sqrt()" in origin(p)


def test_behind_master_weights():
    net, _, x = setting()
    master = [parameter.detach().double().requires_grad_() for parameter in net.parameters()]
    optimizer = torch.optim.SGD(master, lr=0.1)
    with probe(log=None) as p:
        for loss in (steep, gentle):
            loss(net(x)).backward()
        for copy, parameter in zip(master, net.parameters(), strict=True):
            copy.grad = parameter.grad.double()
        net.zero_grad()
        optimizer.step()
    assert "sqrt()" in origin(p)
    assert p.report.findings[0].parameters == [f"master[{index}]" for index in range(6)]


def test_in_a_recurrent_layer_whose_gradient_explodes():
    cell, head, state = nn.Linear(3, 3), nn.Linear(3, 1), torch.zeros(3)
    nn.init.zeros_(cell.bias)
    nn.init.constant_(cell.weight, 100)
    optimizer = torch.optim.SGD([*cell.parameters(), *head.parameters()], lr=0.1)
    with probe(log=None) as p:
        for _ in range(30):
            state = cell(state)
            state = state.tanh()
        head(state).sum().backward()
        optimizer.step()
    assert origin(p) == "state = cell(state)"
