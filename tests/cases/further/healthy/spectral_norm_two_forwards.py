"""Both forms of spectral norm update their vectors in each of two forwards before one backward.

expect: clean
reaches: real_loss -> critic.*
applied: optimizer <- real_loss, fake_loss
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

critic = nn.Sequential(
    nn.utils.spectral_norm(nn.Linear(4, 6)),
    nn.LeakyReLU(0.2, inplace=True),
    nn.utils.parametrizations.spectral_norm(nn.Linear(6, 2)),
)
optimizer = torch.optim.Adam(critic.parameters())

for step in range(5):
    real_loss = F.relu(1 - critic(torch.randn(5, 4))).mean()
    fake_loss = F.relu(1 + critic(torch.randn(5, 4))).mean()
    optimizer.zero_grad()
    (real_loss + fake_loss).backward()
    optimizer.step()
