"""The term that is meant to train the encoder has a weight that rounds down to zero.

expect: unexpected-flow
options: expect={"code_penalty": "encoder"}
losses: code_penalty
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

encoder, decoder = nn.Linear(4, 2), nn.Linear(2, 4)
optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()])

for step in range(3):
    x = torch.randn(5, 4)
    code = encoder(x)
    rebuild_loss, code_penalty = F.mse_loss(decoder(code), x), code.square().mean()
    optimizer.zero_grad()
    (rebuild_loss + (step // 10) * code_penalty).backward()  # @backward
    optimizer.step()
