"""Each optimizer clears after its own step, so the generator's loss waits on the critic until the next iteration.

expect: gradient-leak
parameters: critic.*
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

generator, critic = nn.Linear(2, 4), nn.Linear(4, 1)
generator_opt, critic_opt = torch.optim.Adam(generator.parameters()), torch.optim.Adam(critic.parameters())

for step in range(4):
    fake = generator(torch.randn(5, 2))
    critic_loss = F.softplus(critic(fake.detach()) - critic(torch.randn(5, 4))).mean()
    critic_loss.backward()
    critic_opt.step()  # @step
    critic_opt.zero_grad()
    generator_loss = F.softplus(-critic(fake)).mean()
    generator_loss.backward()  # @leak
    generator_opt.step()
    generator_opt.zero_grad()
