"""Training calls a method that is decorated with no_grad.

expect: no-grad-path
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Agent(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(4, 2)

    @torch.no_grad()  # @cut
    def predict(self, states):  # @cut
        return self.net(states)


agent = Agent()
values = agent.predict(torch.randn(5, 4))  # @cut
loss = F.mse_loss(values, torch.randn(5, 2))
loss.backward()  # @raised
