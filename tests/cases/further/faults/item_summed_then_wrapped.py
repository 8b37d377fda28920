"""The terms are summed as numbers and wrapped in a tensor.

expect: no-grad-path
"""

import torch
from torch import nn

torch.manual_seed(0)

model = nn.Linear(4, 1)

total = 0.0
for x in torch.randn(3, 4):
    total += model(x).square().item()  # @cut
loss = torch.tensor(total / 3)  # @cut
loss.backward()  # @raised
