"""A user's test file, for the pytest plugin."""

import unittest

import pytest
import torch

from autograd_probe import probe


def train(clears):
    model = torch.nn.Linear(3, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        if clears:
            optimizer.zero_grad()
        loss = model(torch.ones(2, 3)).square().mean()
        loss.backward()
        optimizer.step()
    return model


@pytest.fixture
def hidden():
    return torch.ones(3, requires_grad=True).exp()  # saved in a fixture


def test_healthy():
    train(clears=True)


def test_spoiled(hidden):
    hidden += 1
    hidden.sum().backward()


def test_expects_the_error(hidden):
    with pytest.raises(RuntimeError, match="inplace operation"):
        hidden.add_(1).sum().backward()


def test_stale():
    train(clears=False)


def test_stale_again():
    train(clears=False)


def test_stale_and_wrong():
    assert train(clears=False).bias.item() == 100


def test_stale_and_skipped():
    train(clears=False)
    pytest.skip()


@pytest.mark.autograd_probe(ignore="stale-gradient")
def test_stale_but_ignored():
    train(clears=False)


@pytest.mark.autograd_probe(strict=False)
def test_stale_but_lenient():
    train(clears=False)


@pytest.mark.autograd_probe(ignore="stael")
def test_mistyped_mark():
    train(clears=True)


@pytest.mark.autograd_probe(measure=True)
def test_fixture(autograd_probe):
    model = train(clears=True)
    assert autograd_probe.report.reaches("loss", model)
    assert [loss.name for loss in autograd_probe.report.losses if loss.norms] == ["loss"]


@pytest.mark.autograd_probe(strict=False)
def test_with_a_probe_of_its_own():
    with probe(log=None) as p:
        train(clears=False)
    assert [finding.code for finding in p.report.findings] == ["stale-gradient"]


class Classic(unittest.TestCase):
    def test_stale_in_a_test_case(self):
        train(clears=False)
