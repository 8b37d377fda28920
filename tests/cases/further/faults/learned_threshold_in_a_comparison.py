"""A learned threshold is used only in a comparison.

expect: unreached-parameter
parameters: model.threshold
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.threshold = nn.Linear(4, 3), nn.Parameter(torch.zeros(3))

    def forward(self, x):
        hidden = self.project(x)
        keep = hidden > self.threshold  # @cut
        return hidden * keep


model = Gate()
optimizer = torch.optim.Adam(model.parameters())

for step in range(3):
    loss = F.mse_loss(model(torch.randn(5, 4)), torch.rand(5, 3))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
