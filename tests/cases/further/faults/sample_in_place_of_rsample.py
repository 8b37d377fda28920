"""The action is drawn with sample(), through which no gradient passes.

expect: no-grad-path
"""

import torch
from torch import nn

torch.manual_seed(0)

actor = nn.Linear(4, 2)

policy = torch.distributions.Normal(actor(torch.randn(5, 4)), 1.0)
action = policy.sample()  # @cut
loss = (action - 1).square().mean()
loss.backward()  # @raised
