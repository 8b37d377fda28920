"""A position bias is attached to the model after the optimizer was built.

expect: unowned-parameter
parameters: model.position
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

model = nn.Sequential(nn.Linear(4, 3))
optimizer = torch.optim.Adam(model.parameters())
model.position = nn.Parameter(torch.zeros(5, 4))

for step in range(3):
    loss = F.cross_entropy(model(torch.randn(5, 4) + model.position), torch.randint(3, (5,)))
    model.zero_grad()
    loss.backward()
    optimizer.step()
