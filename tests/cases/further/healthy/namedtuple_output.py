"""The terms are fields of a named tuple, added with sum().

expect: clean
reaches: start -> trunk.*, start_head.*
reaches: end -> trunk.*, end_head.*
applied: optimizer <- start, end
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class SpanLosses(NamedTuple):
    start: torch.Tensor
    end: torch.Tensor


trunk, start_head, end_head = nn.Linear(4, 6), nn.Linear(6, 5), nn.Linear(6, 5)
optimizer = torch.optim.Adam([*trunk.parameters(), *start_head.parameters(), *end_head.parameters()])


def criterion(hidden, spans):
    return SpanLosses(
        start=F.cross_entropy(start_head(hidden), spans[0]),
        end=F.cross_entropy(end_head(hidden), spans[1]),
    )


for step in range(3):
    losses = criterion(trunk(torch.randn(3, 4)).tanh(), torch.randint(5, (2, 3)))
    optimizer.zero_grad()
    (sum(losses) / 2).backward()
    optimizer.step()
