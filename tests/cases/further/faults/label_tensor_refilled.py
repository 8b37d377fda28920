"""One label tensor is refilled for the fake batch before the summed loss is backpropagated.

expect: inplace-modified
"""

import torch
from torch import nn

torch.manual_seed(0)

critic = nn.Sequential(nn.Linear(4, 1), nn.Sigmoid())
criterion = nn.BCELoss()

label = torch.ones(5, 1)
real_loss = criterion(critic(torch.randn(5, 4)), label)  # @saved
label.fill_(0)  # @write
fake_loss = criterion(critic(torch.randn(5, 4)), label)
(real_loss + fake_loss).backward()  # @raised
