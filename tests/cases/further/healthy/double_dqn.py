"""The target comes from an argmax and a target network; gradients are clamped through .data.

expect: clean
reaches: td_loss -> policy_net.*
applied: optimizer <- td_loss
"""

import copy

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

policy_net = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 2))
target_net = copy.deepcopy(policy_net)
optimizer = torch.optim.RMSprop(policy_net.parameters())

for step in range(5):
    states, following, actions = torch.randn(6, 4), torch.randn(6, 4), torch.randint(2, (6, 1))
    chosen = policy_net(states).gather(1, actions)
    best = policy_net(following).argmax(1, keepdim=True)
    goal = torch.randn(6, 1) + 0.99 * target_net(following).gather(1, best).detach()
    errors = F.smooth_l1_loss(chosen, goal, reduction="none")
    priority = (errors.detach() + 0.01).sqrt()
    td_loss = (errors / priority).mean()
    optimizer.zero_grad()
    td_loss.backward()
    for p in policy_net.parameters():
        p.grad.data.clamp_(-1, 1)
    optimizer.step()
    if step % 2:
        target_net.load_state_dict(policy_net.state_dict())
