"""Every micro-batch clears the gradient, so only the last of each group is applied.

expect: gradient-discarded
parameters: model.*
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

model = nn.Linear(4, 3)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for index in range(9):
    optimizer.zero_grad(set_to_none=False)  # @cleared
    loss = F.cross_entropy(model(torch.randn(5, 4)), torch.randint(3, (5,))) / 3
    loss.backward()
    if index % 3 == 2:
        optimizer.step()
