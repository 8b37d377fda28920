"""The predicted variance can be negative, and its logarithm is NaN.

expect: nonfinite-loss
options: deep=True
losses: spread
"""

import torch
from torch import nn

torch.manual_seed(0)

model = nn.Linear(4, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for step in range(2):
    mean, variance = model(torch.randn(16, 4)).unbind(1)
    log_variance = variance.log()  # @origin
    fit = ((mean - 1).square() / variance).mean()
    spread = log_variance.mean()
    optimizer.zero_grad()
    (fit + spread).backward()
    optimizer.step()
