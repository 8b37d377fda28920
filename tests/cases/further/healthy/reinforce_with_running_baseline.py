"""The baseline is a running number that came from the policy's own samples, and log-probabilities are kept for one episode.

expect: clean
reaches: policy_loss -> policy.*
applied: optimizer <- policy_loss
"""

import torch
from torch import nn

torch.manual_seed(0)

policy = nn.Linear(3, 2)
optimizer = torch.optim.Adam(policy.parameters())
log_probs, baseline = [], 0.0

for episode in range(5):
    reward = 0
    for t in range(4):
        choice = torch.distributions.Categorical(logits=policy(torch.randn(3)))
        action = choice.sample()
        log_probs.append(choice.log_prob(action))
        reward += action.item()
    policy_loss = -torch.stack(log_probs).sum() * (reward - baseline)
    baseline = 0.9 * baseline + 0.1 * reward + 0.01
    optimizer.zero_grad()
    policy_loss.backward()
    optimizer.step()
    del log_probs[:]
