"""Micro-batches are drawn into one buffer with out=, and backward comes after the last.

expect: inplace-modified
"""

import torch
from torch import nn

torch.manual_seed(0)

model = nn.Linear(4, 1)
batch, total = torch.empty(5, 4), 0

for micro in range(3):
    torch.randn(5, 4, out=batch)  # @write
    total = total + model(batch).square().mean()  # @saved
total.backward()  # @raised
