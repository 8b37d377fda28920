"""The embedding is pushed along its gradient for a second backward, and restored before the step.

expect: clean
reaches: attack_loss -> model.*
applied: optimizer <- loss, attack_loss
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

model = nn.Sequential(nn.Embedding(9, 4), nn.Flatten(), nn.Linear(12, 2))
optimizer = torch.optim.Adam(model.parameters())

for step in range(4):
    tokens, labels, table = torch.randint(9, (5, 3)), torch.randint(2, (5,)), model[0].weight
    loss = F.cross_entropy(model(tokens), labels)
    loss.backward()
    backup = table.data.clone()
    table.data.add_(0.1 * table.grad / table.grad.norm())
    attack_loss = F.cross_entropy(model(tokens), labels)
    attack_loss.backward()
    table.data = backup
    optimizer.step()
    model.zero_grad()
