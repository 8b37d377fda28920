"""The quantiser is straight-through, and its codebook follows running averages after it has been read.

expect: clean
reaches: rebuild_loss -> encoder.*, decoder.*
reaches: commit_loss -> encoder.*
applied: optimizer <- rebuild_loss, commit_loss
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Quantiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("codebook", torch.randn(5, 3))
        self.register_buffer("counts", torch.ones(5))
        self.register_buffer("sums", self.codebook.clone())

    def forward(self, z):
        nearest = F.one_hot(torch.cdist(z, self.codebook).argmin(1), 5).float()
        codes = nearest @ self.codebook
        self.counts.data.mul_(0.9).add_(nearest.sum(0), alpha=0.1)
        self.sums.data.mul_(0.9).add_(nearest.T @ z.detach(), alpha=0.1)
        self.codebook.data.copy_(self.sums / self.counts[:, None])
        return z + (codes - z).detach(), F.mse_loss(z, codes.detach())


encoder, quantiser, decoder = nn.Linear(6, 3), Quantiser(), nn.Linear(3, 6)
optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()])

for step in range(4):
    x = torch.randn(8, 6)
    quantised, commit_loss = quantiser(encoder(x))
    rebuild_loss = F.mse_loss(decoder(quantised), x)
    optimizer.zero_grad()
    (rebuild_loss + 0.25 * commit_loss).backward()
    optimizer.step()
