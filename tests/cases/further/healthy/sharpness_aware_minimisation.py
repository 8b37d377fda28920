"""The first gradient only moves the weights uphill; the second is the one applied.

expect: clean
reaches: clean_loss -> model.*
reaches: sharp_loss -> model.*
applied: optimizer <- sharp_loss
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

for step in range(4):
    x, y = torch.randn(5, 4), torch.randint(3, (5,))
    clean_loss = F.cross_entropy(model(x), y)
    clean_loss.backward()
    with torch.no_grad():
        norm = torch.stack([p.grad.norm() for p in model.parameters()]).norm()
        shifts = [0.05 * p.grad / norm for p in model.parameters()]
        for p, shift in zip(model.parameters(), shifts):
            p.add_(shift)
    optimizer.zero_grad()
    sharp_loss = F.cross_entropy(model(x), y)
    sharp_loss.backward()
    with torch.no_grad():
        for p, shift in zip(model.parameters(), shifts):
            p.sub_(shift)
    optimizer.step()
    optimizer.zero_grad()
