"""Each step's predictions go into a dict with their graph.

expect: graph-retained
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

model, log = nn.Linear(4, 3), {}
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for step in range(6):
    scores = model(torch.randn(5, 4))
    loss = F.cross_entropy(scores, torch.randint(3, (5,)))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    log[step] = {"loss": loss.item(), "scores": scores.cpu()}  # @holder
