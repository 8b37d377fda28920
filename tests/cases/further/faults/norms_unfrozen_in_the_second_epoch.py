"""The optimizer took only what was trainable, and the norm layer is unfrozen later.

expect: unowned-parameter
parameters: model.1.*
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

model = nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.Linear(6, 3))
model[:2].requires_grad_(False)
optimizer = torch.optim.Adam(filter(lambda p: p.requires_grad, model.parameters()))

for epoch in range(2):
    for step in range(3):
        loss = F.cross_entropy(model(torch.randn(5, 4)), torch.randint(3, (5,)))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    model[1].requires_grad_(True)
