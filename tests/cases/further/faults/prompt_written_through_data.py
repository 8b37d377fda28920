"""The learned prompt is copied into the embeddings through .data.

expect: unreached-parameter
parameters: prompt
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

embed, head, prompt = nn.Embedding(9, 4), nn.Linear(4, 2), nn.Parameter(torch.randn(2, 4))
optimizer = torch.optim.Adam([*embed.parameters(), *head.parameters(), prompt])

for step in range(3):
    tokens = embed(torch.randint(9, (3, 5)))
    tokens.data[:, :2] = prompt.data  # @cut
    loss = F.cross_entropy(head(tokens.mean(1)), torch.randint(2, (3,)))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
