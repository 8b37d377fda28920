"""One layer's gradient is masked through NumPy, and the other is pruned by torch halfway through.

expect: clean
reaches: loss -> model.*
applied: optimizer <- loss
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import prune

torch.manual_seed(0)

model = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 3))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
kept = model[0].weight.detach().abs().numpy() > 0.1

for step in range(6):
    if step == 3:
        prune.l1_unstructured(model[2], "weight", amount=0.3)
    loss = F.cross_entropy(model(torch.randn(5, 4)), torch.randint(3, (5,)))
    optimizer.zero_grad()
    loss.backward()
    model[0].weight.grad.data = torch.from_numpy(np.where(kept, model[0].weight.grad.numpy(), 0))
    optimizer.step()
