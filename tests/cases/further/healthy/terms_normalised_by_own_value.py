"""Each term is weighted by a detached or numeric function of the losses themselves.

expect: clean
reaches: pixel_loss -> model.*
applied: optimizer <- pixel_loss, edge_loss
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

model = nn.Linear(4, 4)
optimizer = torch.optim.Adam(model.parameters())

for step in range(4):
    x = torch.randn(5, 4)
    output = model(x)
    pixel_loss = F.mse_loss(output, x)
    edge_loss = F.l1_loss(output.diff(), x.diff())
    balance = pixel_loss.item() / edge_loss.item()
    total = pixel_loss / pixel_loss.detach() + balance * edge_loss
    optimizer.zero_grad()
    total.backward()
    optimizer.step()
