"""The checkpointed lambda reads a loop variable, so every recomputation uses the last width.

expect: checkpoint-mismatch
"""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

torch.manual_seed(0)

hidden, total = nn.Linear(4, 6)(torch.randn(5, 4)), 0

for width in (2, 4, 6):
    total = total + checkpoint(lambda h: h[:, :width].tanh().sum(), hidden, use_reentrant=False)  # @saved
total.backward()  # @raised
