"""A term is copied into a fresh tensor that requires grad, so it looks alive.

expect: dead-loss
losses: smooth_loss
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

model = nn.Linear(4, 4)
optimizer = torch.optim.Adam(model.parameters())

for step in range(3):
    output = model(torch.randn(5, 4))
    fit = F.mse_loss(output, torch.randn(5, 4))
    smooth_loss = torch.tensor(output.diff().abs().mean(), requires_grad=True)  # @cut
    optimizer.zero_grad()
    (fit + smooth_loss).backward()
    optimizer.step()
