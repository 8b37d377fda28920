"""The loss runs on detached embeddings, and their gradient is then pushed through the encoder chunk by chunk.

expect: clean
reaches: contrast_loss -> encoder.*
applied: optimizer <- contrast_loss
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

encoder = nn.Linear(4, 3)
optimizer = torch.optim.Adam(encoder.parameters())

for step in range(4):
    x = torch.randn(8, 4)
    with torch.no_grad():
        cached = encoder(x)
    cached.requires_grad_()
    contrast_loss = F.cross_entropy(cached[:4] @ cached[4:].T, torch.arange(4))
    contrast_loss.backward()
    optimizer.zero_grad()
    for chunk, slope in zip(x.split(4), cached.grad.split(4)):
        surrogate = (encoder(chunk) * slope).sum()
        surrogate.backward()
    optimizer.step()
