"""With a scaler, zero_grad comes between the backward and the step.

expect: gradient-discarded
parameters: model.*
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
scaler = torch.amp.GradScaler("cpu")

for step in range(4):
    loss = F.mse_loss(model(torch.randn(5, 4)), torch.randn(5, 1))
    scaler.scale(loss).backward()
    optimizer.zero_grad(set_to_none=False)  # @cleared
    scaler.step(optimizer)
    scaler.update()
