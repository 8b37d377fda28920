"""The schedule of the checks on values, and the norms that they read."""

import itertools
import math

import pytest
import torch

from autograd_probe.capture.state.context import Context
from autograd_probe.capture.state.readout import Readout
from autograd_probe.capture.state.sampling import Turns
from autograd_probe.capture.state.tensors import Tensors


def sampled(iterations):
    return list(filter(Turns().take, iterations))


def test_samples_thin_out_and_leave_no_long_gap():
    samples = sampled(range(20_000))
    assert samples[:3] == [0, 1, 2] and len(samples) < 0.02 * 20_000
    assert all(later - earlier <= earlier / 5 for earlier, later in itertools.pairwise(samples) if earlier >= 20)


def test_what_has_a_turn_only_now_and_then_makes_up_for_the_samples_that_it_missed():
    samples = sampled(range(100, 2000, 10))
    assert samples[:3] == [100, 110, 120] and 20 < len(samples) < 40 and samples[-1] > 1880


@pytest.mark.parametrize(
    ("tensor", "norm"),
    [
        (torch.tensor([3.0, 4.0]), 5),
        (torch.tensor([3e-30, 4e-30]), 5e-30),
        (torch.tensor([3e30, 4e30]), 5e30),
        (torch.full((400,), 60000, dtype=torch.float16), 1.2e6),
        (torch.ones(90_000, dtype=torch.bfloat16), 300),
        (torch.tensor([3 + 4j]).conj(), 5),
        (torch.sparse_coo_tensor([[0, 0, 1]], [1.0, 2.0, 4.0], (9,), check_invariants=True), 5),
        (torch.ones(1).expand(9), 3),
        (torch.zeros(2), 0),
        (torch.tensor([1, math.nan]), math.nan),
        (torch.tensor([1, math.inf]), math.inf),
    ],
)
def test_norms(tensor, norm):
    (answer,) = Readout(Context(Tensors())).norms([tensor]).values()
    assert answer == pytest.approx(norm, rel=1e-6, abs=0, nan_ok=True)


def test_what_cannot_be_read_has_no_norm():
    assert Readout(Context(Tensors())).norms([None, torch.ones(2, device="meta")]).values() == [None, None]


def test_norms_of_many_come_in_their_order_whatever_the_shapes():
    generator = torch.Generator().manual_seed(0)
    shapes = [(3, 4), (4,), (), (3, 4), (200, 100), (4,), (200, 100), (4, 3)]
    scales = [1, 1e-30, 2, 0, 1e25, 3, 1, 1e30]
    tensors = [torch.randn(shape, generator=generator) * scale for shape, scale in zip(shapes, scales, strict=True)]
    answers = Readout(Context(Tensors())).norms(tensors)
    expected = [tensor.double().norm().item() for tensor in tensors]
    assert answers.values() == pytest.approx(expected, rel=1e-5, abs=0)


@pytest.mark.parametrize("kept_bytes", [0, 8])
def test_a_tensor_that_has_lost_memory_is_not_read_along_with_whole_ones(kept_bytes):
    lost = torch.ones(4)
    lost.untyped_storage().resize_(kept_bytes)
    first, second = Readout(Context(Tensors())).norms([torch.ones(4), lost]).values()
    assert first == 2 and second is None


def test_a_tensor_that_was_whole_at_one_sample_is_looked_at_again_at_the_next():
    readout, tensors = Readout(Context(Tensors())), [torch.ones(4), torch.ones(4)]
    assert readout.norms(tensors).values() == [2, 2]
    tensors[1].untyped_storage().resize_(0)
    assert readout.norms(tensors).values() == [2, None]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_nested_tensor_has_no_norm():
    nested = torch.nested.nested_tensor([torch.ones(1), torch.ones(3)])
    assert Readout(Context(Tensors())).norms([torch.ones(4), nested]).values() == [2, None]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize(("count", "side"), [(5, 2), (70, 90), (2, 600)])
def test_norms_of_more_numbers_than_are_widened_at_a_time(dtype, count, side):
    tensors = [torch.full((side, side), number, dtype=dtype) for number in range(count)]
    answers = Readout(Context(Tensors())).norms(tensors)
    assert answers.values() == pytest.approx([side * number for number in range(count)], rel=1e-5, abs=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(), (5,), (3, 4), (100, 90)])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_largest_magnitudes_alone_and_together(dtype, shape, is_transposed):
    extremes = [-3, 2, 0, torch.finfo(dtype).tiny, -math.inf, math.nan]
    tensors = [torch.zeros(shape, dtype=dtype) for _ in extremes]
    for tensor, extreme in zip(tensors, extremes, strict=True):
        tensor.view(-1)[tensor.numel() // 2] = extreme
    tensors = [tensor.t() for tensor in tensors] if is_transposed else tensors
    readout = Readout(Context(Tensors()))
    expected = pytest.approx([*map(abs, extremes), math.nan], rel=0, abs=0, nan_ok=True)
    assert readout.magnitudes_now([*tensors, None]) == expected
    assert [readout.magnitudes_now([each])[0] for each in (*tensors, None)] == expected
    assert tensors[0].min() == -3
