"""A saliency map is computed after each step; what its backward leaves on the weights is cleared.

expect: clean
reaches: loss -> model.*
applied: optimizer <- loss
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

model = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 3))
optimizer = torch.optim.Adam(model.parameters())

for step in range(4):
    loss = F.cross_entropy(model(torch.randn(5, 4)), torch.randint(3, (5,)))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    image = torch.randn(4, requires_grad=True)
    model(image).max().backward()
    print(image.grad.abs().argmax())
