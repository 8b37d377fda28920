"""The reference log-probabilities come from the same model under no_grad, and enter a per-token sum.

expect: clean
reaches: loss -> model.*
applied: optimizer <- loss
"""

import torch
from torch import nn

torch.manual_seed(0)

model = nn.Linear(4, 5)
optimizer = torch.optim.Adam(model.parameters())

for step in range(4):
    x, advantage = torch.randn(6, 4), torch.randn(6)
    with torch.no_grad():
        reference = model(x).log_softmax(1)[:, 0]
    log_prob = model(x).log_softmax(1)[:, 0]
    gain = torch.exp(log_prob - log_prob.detach()) * advantage
    drift = torch.exp(reference - log_prob) - (reference - log_prob) - 1
    loss = -(gain - 0.04 * drift).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
