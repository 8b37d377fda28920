"""The memory bank is updated through .data after the scores have saved it.

expect: untracked-write
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

encoder, bank = nn.Linear(4, 3), torch.randn(8, 3)
optimizer = torch.optim.SGD(encoder.parameters(), lr=0.1)

for rows in torch.arange(8).split(4):
    features = encoder(torch.randn(4, 4))
    scores = features @ bank.T  # @saved
    bank.data[rows] = features.data  # @write
    loss = F.cross_entropy(scores, rows)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
