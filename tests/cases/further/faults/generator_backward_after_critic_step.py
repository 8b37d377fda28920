"""Both losses come from one forward, and the critic is stepped before the generator's loss runs back through it.

expect: inplace-modified
parameters: critic.weight
"""

import torch
from torch import nn

torch.manual_seed(0)

generator, critic = nn.Linear(2, 4), nn.Linear(4, 1)
generator_opt, critic_opt = (
    torch.optim.Adam(generator.parameters()),
    torch.optim.RMSprop(critic.parameters(), foreach=True),
)

fake_score = critic(generator(torch.randn(5, 2)))  # @saved
real_score = critic(torch.randn(5, 4))
critic_loss, generator_loss = (fake_score - real_score).mean(), -fake_score.mean()
critic_loss.backward(retain_graph=True)
critic_opt.step()  # @write
generator_opt.zero_grad()
generator_loss.backward()  # @raised
generator_opt.step()
