"""A row with a NaN is dropped from the loss, but the head's weight gradient still multiplies by it.

expect: nonfinite-gradient
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

body, head = nn.Linear(4, 4), nn.Linear(4, 2)
optimizer = torch.optim.SGD([*body.parameters(), *head.parameters()], lr=0.1)

for step in range(3):
    x, y = torch.randn(5, 4), torch.randn(5, 2)
    x[0, 0] = torch.nan
    hidden = body(x).tanh()
    output = head(hidden)  # @origin
    loss = F.mse_loss(output[1:], y[1:])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
