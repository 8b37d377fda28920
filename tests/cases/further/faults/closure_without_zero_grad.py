"""The L-BFGS closure never clears the gradient.

expect: stale-gradient
parameters: model.*
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

model = nn.Linear(4, 1)
optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=2)
x, y = torch.randn(8, 4), torch.randn(8, 1)


def closure():
    loss = F.mse_loss(model(x), y)
    loss.backward()
    return loss


for step in range(3):
    optimizer.step(closure)  # @step
