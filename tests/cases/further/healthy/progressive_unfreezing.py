"""One more layer is unfrozen in each epoch and given its own parameter group.

expect: clean
reaches: loss -> model.*
applied: optimizer <- loss
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 3)).requires_grad_(False)
optimizer = torch.optim.Adam(model[2].requires_grad_(True).parameters())

for epoch in range(3):
    if epoch:
        layer = model[2 - epoch].requires_grad_(True)
        optimizer.add_param_group({"params": layer.parameters(), "lr": 1e-4})
    for step in range(3):
        loss = F.cross_entropy(model(torch.randn(5, 4)), torch.randint(3, (5,)))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
