"""On a GPU, backward runs on the device's own threads, and reading a value stalls the stream."""

import warnings

import pytest
import torch
from scripts import alarms, cell, source_at
from torch import nn
from torch.utils.checkpoint import checkpoint

from autograd_probe import probe

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def training(compute_loss):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)).cuda(), torch.randn(8, 4).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        fit = compute_loss(model, x)
        fit.backward()
        optimizer.step()
    return nn.utils.parameters_to_vector(model.parameters())


def squared(model, x):
    return model(x).square().mean()


def test_the_same_bits_and_one_wait_for_each_step():
    def waits(block):
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with warnings.catch_warnings(record=True, action="always") as caught, block:
                weights = training(squared)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return weights, sum("synchronizing" in str(warning.message) for warning in caught)

    (plain, usual), (probed, count) = waits(torch.enable_grad()), waits(probe(log=None))
    assert torch.equal(plain, probed)
    assert count <= usual + 3


def test_a_checkpoints_inner_backward_on_the_devices_thread():
    with probe(log=None) as p:
        training(lambda model, x: checkpoint(model[2], model[0](x), use_reentrant=True).square().mean())
    assert (alarms(p.report), cell(p.report, "fit", "model.2.weight")) == ([], "applied")


def test_a_write_in_a_hook_on_the_devices_thread():
    def spoiling(model, x):
        hidden = model(x).exp()
        values = hidden.detach()
        hidden.register_hook(lambda grad: values.mul_(grad))
        return hidden.sum()

    with pytest.raises(RuntimeError), probe(log=None) as p:
        training(spoiling)
    assert "values.mul_(grad)" in source_at(p.report.findings[0], "write")


def test_the_origin_of_a_nan_is_read_at_the_step():
    with probe(log=None) as p:
        training(lambda model, x: (0 * model(x)).square().sqrt().sum())
    assert "backward of sqrt" in p.report.findings[0].message


def test_a_nonfinite_loss_is_read_at_the_step():
    with probe(log=None) as p:
        training(lambda model, x: model(x)[:0].mean())
    assert alarms(p.report) == ["nonfinite-loss"]


def test_the_origin_of_a_nan_in_an_earlier_micro_batch():
    def accumulating(model, x):
        (0 * model(x)).sqrt().sum().backward()
        return squared(model, x)

    with probe(log=None) as p:
        training(accumulating)
    assert "backward of sqrt" in p.report.findings[0].message
