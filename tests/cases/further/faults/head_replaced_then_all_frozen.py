"""The freezing loop comes after the new head is attached, and freezes it too.

expect: no-grad-path
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

model = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 5))
model[2] = nn.Linear(6, 2)
for p in model.parameters():
    p.requires_grad = False  # @cut
model[2].requires_grad = True

loss = F.cross_entropy(model(torch.randn(5, 4)), torch.randint(2, (5,)))
loss.backward()  # @raised
