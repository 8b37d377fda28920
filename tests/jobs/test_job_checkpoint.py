import pytest
import torch
from job_support import source_of
from torch import nn
from torch.utils.checkpoint import CheckpointError, checkpoint

from autograd_probe import probe


class Block(nn.Module):
    """Its second call is unlike its first, in the way that `change` names."""

    def __init__(self, change=None):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.change, self.calls = change, 0

    def forward(self, x):
        self.calls += 1
        change = self.change if self.calls > 1 else None
        x = self.layer(x)
        if change == "shape":
            x = x[:2]
        if change == "type":
            x = x.double()
        x = x.sin()  # differs
        return x if change == "count" else x.cos()  # goes missing


def explained(change):
    blocks = nn.ModuleList([Block(), Block(change), Block()])
    with pytest.raises(CheckpointError) as raised, probe(log=None) as p:
        hidden = torch.randn(3, 4)
        for block in blocks:
            hidden = checkpoint(block, hidden, use_reentrant=False)
        hidden.sum().backward()
    finding = p.report.findings[0]
    assert finding.code == "checkpoint-mismatch" and str(finding) in raised.value.__notes__[0]
    assert finding.sites[0].module == "blocks.1"
    return finding


@pytest.mark.parametrize(("change", "after"), [("shape", "float32 [2, 4]"), ("type", "float64 [3, 4]")])
def test_the_tensor_that_differs_gets_its_module_and_line(change, after):
    finding = explained(change)
    assert "# differs" in source_of(finding, "saved")
    assert "float32 [3, 4]" in finding.message and after in finding.message


def test_so_does_a_tensor_that_is_missing():
    assert "# goes missing" in source_of(explained("count"), "saved")
