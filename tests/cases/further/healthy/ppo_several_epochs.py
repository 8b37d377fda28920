"""One rollout is reused for several epochs, with advantages that come from the critic through a deliberate cut.

expect: clean
reaches: policy_loss -> actor.*, log_std
reaches: value_loss -> critic.*
reaches: entropy -> log_std
applied: optimizer <- policy_loss, value_loss, entropy
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

actor, critic, log_std = nn.Linear(4, 2), nn.Linear(4, 1), nn.Parameter(torch.zeros(2))
optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters(), log_std])

for rollout in range(2):
    states, returns = torch.randn(8, 4), torch.randn(8)
    with torch.no_grad():
        old = torch.distributions.Normal(actor(states), log_std.exp())
        actions = old.sample()
        old_log_prob = old.log_prob(actions).sum(1)
        advantage = returns - critic(states).squeeze(1)
    for epoch in range(2):
        for rows in torch.randperm(8).split(4):
            policy = torch.distributions.Normal(actor(states[rows]), log_std.exp())
            ratio = (policy.log_prob(actions[rows]).sum(1) - old_log_prob[rows]).exp()
            policy_loss = -torch.min(ratio * advantage[rows], ratio.clamp(0.8, 1.2) * advantage[rows]).mean()
            value_loss = F.mse_loss(critic(states[rows]).squeeze(1), returns[rows])
            entropy = policy.entropy().mean()
            loss = policy_loss + 0.5 * value_loss - 0.01 * entropy
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.5)
            optimizer.step()
