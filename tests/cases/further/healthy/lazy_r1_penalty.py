"""Every second step the critic takes an extra step on a penalty for its slope at real samples.

expect: clean
reaches: generator_loss -> generator.*, critic.*
applied: critic_opt <- critic_loss, r1_penalty
applied: generator_opt <- generator_loss
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

generator = nn.Linear(2, 4)
critic = nn.Sequential(nn.Linear(4, 6), nn.Softplus(), nn.Linear(6, 1))
generator_opt, critic_opt = torch.optim.Adam(generator.parameters()), torch.optim.Adam(critic.parameters())

for step in range(5):
    real = torch.randn(5, 4)
    critic_loss = F.softplus(critic(generator(torch.randn(5, 2)).detach()) - critic(real)).mean()
    critic.zero_grad()
    critic_loss.backward()
    critic_opt.step()
    if step % 2 == 0:
        real.requires_grad = True
        (slope,) = torch.autograd.grad(critic(real).sum(), real, create_graph=True)
        r1_penalty = slope.square().sum(1).mean()
        critic.zero_grad()
        (5 * r1_penalty).backward()
        critic_opt.step()
    generator_loss = F.softplus(-critic(generator(torch.randn(5, 2)))).mean()
    generator.zero_grad()
    generator_loss.backward()
    generator_opt.step()
