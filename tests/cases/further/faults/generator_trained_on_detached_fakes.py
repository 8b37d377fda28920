"""The generator's loss reuses the detached fakes, so it reaches only the critic.

expect: unreached-parameter
parameters: generator.*
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

generator, critic = nn.Linear(2, 4), nn.Linear(4, 1)
generator_opt, critic_opt = torch.optim.Adam(generator.parameters()), torch.optim.Adam(critic.parameters())

for step in range(3):
    fake = generator(torch.randn(5, 2)).detach()  # @cut
    critic_loss = F.softplus(critic(fake) - critic(torch.randn(5, 4))).mean()
    critic_opt.zero_grad()
    critic_loss.backward()
    critic_opt.step()
    generator_loss = F.softplus(-critic(fake)).mean()
    generator_opt.zero_grad()
    generator_loss.backward()
    generator_opt.step()
