"""The loss is detached and told to require grad, which silences the error and trains nothing.

expect: dead-loss
parameters: model.*
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

model = nn.Linear(4, 3)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for step in range(3):
    predicted = model(torch.randn(5, 4)).argmax(1)  # @cut
    loss = F.mse_loss(predicted.float(), torch.ones(5))
    loss.requires_grad = True
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
