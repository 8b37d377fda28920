"""The loss runs in chunks on a detached copy of the hidden state, whose gradient then goes into the trunk.

expect: clean
reaches: chunk_loss -> trunk.*
applied: optimizer <- chunk_loss
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

trunk, head = nn.Linear(4, 6), nn.Linear(6, 9).requires_grad_(False)
optimizer = torch.optim.Adam(trunk.parameters())

for step in range(4):
    hidden, labels = trunk(torch.randn(8, 4)), torch.randint(9, (8,))
    copied = hidden.detach().requires_grad_()
    for rows in torch.arange(8).split(4):
        chunk_loss = F.cross_entropy(head(copied[rows]), labels[rows])
        chunk_loss.backward()
    hidden.backward(copied.grad)
    optimizer.step()
    optimizer.zero_grad()
