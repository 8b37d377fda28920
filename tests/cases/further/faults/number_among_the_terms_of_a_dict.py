"""One value in a dict of terms is a Python number.

expect: dead-loss
losses: size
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
    terms = {"fit": F.mse_loss(output, y), "size": output.abs().mean().item()}  # @cut
    loss = sum(terms.values())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
