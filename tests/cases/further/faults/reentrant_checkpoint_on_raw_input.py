"""A reentrant checkpoint whose input needs no gradient gives none to the layers inside it.

expect: unreached-parameter
parameters: stem.*
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

torch.manual_seed(0)

stem, head = nn.Linear(4, 6), nn.Linear(6, 3)
optimizer = torch.optim.SGD([*stem.parameters(), *head.parameters()], lr=0.1)

for step in range(3):
    hidden = checkpoint(stem, torch.randn(5, 4), use_reentrant=True)  # @cut
    loss = F.cross_entropy(head(hidden), torch.randint(3, (5,)))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
