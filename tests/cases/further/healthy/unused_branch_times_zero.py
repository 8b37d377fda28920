"""An idle head is added to the loss with weight zero, so that every parameter gets a gradient.

expect: clean
reaches: fit -> trunk.*, head.*
applied: optimizer <- fit
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

trunk, head, idle = nn.Linear(4, 6), nn.Linear(6, 1), nn.Linear(6, 2)
optimizer = torch.optim.Adam([*trunk.parameters(), *head.parameters(), *idle.parameters()])

for step in range(4):
    hidden = trunk(torch.randn(5, 4))
    fit = F.mse_loss(head(hidden), torch.randn(5, 1))
    keep_alive = idle(hidden).sum()
    optimizer.zero_grad()
    (fit + 0.0 * keep_alive).backward()
    optimizer.step()
