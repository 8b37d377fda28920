"""The advantage still hangs on the critic's graph, which the value loss has freed.

expect: graph-freed
losses: policy_loss
"""

import torch
from torch import nn

torch.manual_seed(0)

actor, critic = nn.Linear(4, 2), nn.Linear(4, 1)
actor_opt, critic_opt = torch.optim.Adam(actor.parameters()), torch.optim.Adam(critic.parameters())
states = torch.randn(6, 4)

advantage = torch.randn(6, 1) - critic(states)
value_loss = advantage.square().mean()
value_loss.backward()  # @freed
critic_opt.step()
log_prob = actor(states).log_softmax(1)[:, :1]
policy_loss = -(log_prob * advantage).mean()  # @link
policy_loss.backward()  # @raised
actor_opt.step()
