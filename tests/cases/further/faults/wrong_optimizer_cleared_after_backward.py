"""The critic's gradient is cleared just before its step, where the actor's was meant.

expect: gradient-discarded
parameters: critic.*
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

actor, critic = nn.Linear(4, 2), nn.Linear(4, 1)
actor_opt, critic_opt = torch.optim.Adam(actor.parameters()), torch.optim.Adam(critic.parameters())

for step in range(3):
    states = torch.randn(5, 4)
    critic_loss = F.mse_loss(critic(states), torch.randn(5, 1))
    critic_loss.backward()
    critic_opt.zero_grad()  # @cleared
    critic_opt.step()
    actor_loss = F.cross_entropy(actor(states), torch.randint(2, (5,)))
    actor_opt.zero_grad()
    actor_loss.backward()
    actor_opt.step()
