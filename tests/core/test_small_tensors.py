"""The shortcut for a step's small tensors gives the norms of the long way, and reads nothing that has changed form."""

import math

import pytest
import torch

from autograd_probe.capture.state.context import Context
from autograd_probe.capture.state.readout import Norms, Readout
from autograd_probe.capture.state.small_tensors import SmallTensors, groups_of
from autograd_probe.capture.state.tensors import Tensors
from autograd_probe.capture.state.weight_samples import Movements, WeightSample


def norms_of(small, weights):
    gradients, movements = Norms(len(weights)), Movements(len(weights))
    small.read(weights, gradients, movements)
    return gradients.values(), *movements.estimates()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_the_norms_are_those_of_the_long_way(dtype):
    generator = torch.Generator().manual_seed(0)
    shapes = [(3, 4), (4,), (), (3, 4), (4,), (4, 3), (3, 4), (4,)]
    scales = [1, 1e-30, 2, 0, 1e25, 3, math.nan, 1]
    weights = [torch.randn(shape, generator=generator).to(dtype).requires_grad_() for shape in shapes]
    grads = [(torch.randn_like(weight) * scale).detach() for weight, scale in zip(weights, scales, strict=True)]
    readout = Readout(Context(Tensors()))
    small, sample = SmallTensors(groups_of(weights), grads, weights), WeightSample(weights)
    gradients = readout.norms(grads).values()
    for weight, grad in zip(weights, grads, strict=True):
        weight.data -= grad
        grad.zero_()
    assert small.count == len(weights)
    expected = gradients, *sample.movements(weights, readout).estimates()
    for found, true in zip(norms_of(small, weights), expected, strict=True):
        assert found == pytest.approx(true, rel=1e-5, abs=0, nan_ok=True)


def test_large_ones_are_left_to_the_long_way():
    weights = [torch.ones(4), torch.ones(200, 100)]
    small = SmallTensors(groups_of(weights), weights, weights)
    assert small.others(["small", "large"]) == [None, "large"] and not small.has_left_out


def with_storage_of(size, tensor):
    tensor.untyped_storage().resize_(size)
    return tensor


CHANGED = {
    "freed": lambda: with_storage_of(0, torch.ones(2, 2)),
    "cut short": lambda: with_storage_of(8, torch.ones(2, 2)),
    "a view past the end": lambda: with_storage_of(16, torch.ones(2, 2, 2)[1]),
    "reshaped": lambda: torch.ones(4),
    "wider": lambda: torch.ones(2, 2, dtype=torch.float64),
    "as many bytes in another dtype": lambda: torch.ones(2, 1, dtype=torch.float64),
    "sparse": lambda: torch.ones(2, 2).to_sparse(),
    "meta": lambda: torch.ones(2, 2, device="meta"),
    "missing": lambda: None,
}


@pytest.mark.parametrize("position", [0, 2])
@pytest.mark.parametrize("change", CHANGED)
def test_a_group_with_a_changed_tensor_is_not_read_and_the_others_are(change, position):
    whole = [torch.ones(2, 2), torch.ones(9), torch.ones(2, 2)]
    changed = [CHANGED[change]() if number == position else each for number, each in enumerate(whole)]
    groups = groups_of(whole)
    for grads, weights in (whole, changed), (changed, whole):
        small = SmallTensors(groups, grads, weights)
        assert small.has_left_out and norms_of(small, whole) == ([None, 3, None], [None, 3, None], [None, 0, None])
    during_step = norms_of(SmallTensors(groups, whole, whole), changed)
    assert during_step == ([2, 3, 2], [None, 3, None], [None, 0, None])


def test_the_history_stays_true_when_a_weight_is_given_another_shape(run):
    source = """
        one, other = nn.Parameter(torch.ones(4)), nn.Parameter(torch.ones(4))
        optimizer = torch.optim.SGD([one, other], lr=0.01)
        for step in range(6):
            optimizer.zero_grad()
            if step == 2:
                other.data = torch.ones(3, 3)
            (one.sum() + other.clone().sum()).backward()
            optimizer.step()
    """
    history = run(source).report.history
    assert history.gradients["other"] == [2, 2, 3, 3] and history.gradients["one"] == [2] * 4
    assert history.updates["other"] == pytest.approx([0.01] * 4, rel=0.06)
