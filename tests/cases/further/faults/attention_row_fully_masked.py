"""An empty sequence masks a whole row with minus infinity, and its softmax is NaN.

expect: nonfinite-loss
options: deep=True
losses: loss
"""

import math

import torch
from torch import nn

torch.manual_seed(0)

score = nn.Linear(4, 1)
optimizer = torch.optim.SGD(score.parameters(), lr=0.1)

for lengths in torch.tensor([[3, 2], [3, 0]]):
    tokens = torch.randn(2, 3, 4)
    padding = torch.arange(3) >= lengths[:, None]
    logits = score(tokens)[..., 0].masked_fill(padding, -math.inf)
    attention = logits.softmax(1)  # @origin
    loss = (attention[..., None] * tokens).sum(1).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
