"""An update through .data comes between two backwards over one graph.

expect: untracked-write
"""

import torch
from torch import nn

torch.manual_seed(0)

trunk, head = nn.Linear(4, 6), nn.Linear(6, 2)

hidden = trunk(torch.randn(5, 4))
output = head(hidden)  # @saved
first_loss, second_loss = output[:, 0].square().mean(), output[:, 1].abs().mean()
first_loss.backward(retain_graph=True)
for p in head.parameters():
    p.data.add_(p.grad, alpha=-0.1)  # @write
second_loss.backward()
