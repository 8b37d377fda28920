"""The terms are fields of a dataclass, which adds them up in a property.

expect: clean
reaches: rebuild -> encoder.*, decoder.*
reaches: divergence -> encoder.*
applied: optimizer <- rebuild, divergence
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


@dataclass
class Losses:
    rebuild: torch.Tensor
    divergence: torch.Tensor

    @property
    def total(self):
        return self.rebuild + 0.5 * self.divergence


encoder, decoder = nn.Linear(6, 4), nn.Linear(2, 6)
optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()])


def evaluate(x):
    mean, log_var = encoder(x).chunk(2, dim=1)
    z = mean + torch.randn_like(mean) * (0.5 * log_var).exp()
    return Losses(F.mse_loss(decoder(z), x), -0.5 * torch.mean(1 + log_var - mean.square() - log_var.exp()))


for step in range(3):
    result = evaluate(torch.randn(5, 6))
    optimizer.zero_grad()
    result.total.backward()
    optimizer.step()
