"""A detached metric is added with weight zero.

expect: clean
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

body, head = nn.Linear(4, 4), nn.Linear(4, 2)
optimizer = torch.optim.SGD([*body.parameters(), *head.parameters()], lr=0.1)

for step in range(3):
    x, y = torch.randn(5, 4), torch.randn(5, 2)
    output = head(body(x))
    size = output.detach().abs().mean()
    loss = F.mse_loss(output, y) + 0.0 * size
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
