"""One helper does the backward, step and clearing for both networks, so the actor's loss stays on the critic.

expect: gradient-leak
parameters: critic.*
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

actor, critic = nn.Linear(4, 2), nn.Linear(2, 1)
actor_opt, critic_opt = torch.optim.Adam(actor.parameters()), torch.optim.Adam(critic.parameters())


def update(optimizer, loss):
    loss.backward()  # @leak
    optimizer.step()  # @step
    optimizer.zero_grad()


for step in range(4):
    critic_loss = F.mse_loss(critic(torch.randn(5, 2)), torch.randn(5, 1))
    update(critic_opt, critic_loss)
    actor_loss = -critic(actor(torch.randn(5, 4))).mean()
    update(actor_opt, actor_loss)
