"""Features are written into a preallocated table, which chains every step's graph.

expect: graph-retained
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

model, table = nn.Linear(4, 3), torch.zeros(6, 3)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for step in range(6):
    scores = model(torch.randn(5, 4))
    table[step] = scores.softmax(1).mean(0)  # @holder
    loss = F.cross_entropy(scores, torch.randint(3, (5,)))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
