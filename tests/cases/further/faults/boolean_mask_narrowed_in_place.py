"""A mask that has selected rows is narrowed with &= for the next term.

expect: inplace-modified
"""

import torch
from torch import nn

torch.manual_seed(0)

model = nn.Linear(4, 1)
depth = torch.linspace(0, 1, 8)

error = (model(torch.randn(8, 4))[:, 0] - depth).abs()
valid = depth > 0.1
all_loss = error[valid].mean()  # @saved
valid &= depth < 0.6  # @write
near_loss = error[valid].mean()
(all_loss + near_loss).backward()  # @raised
