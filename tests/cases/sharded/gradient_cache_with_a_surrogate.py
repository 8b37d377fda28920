"""The cached gradient goes on by way of a dot product with the features.

expect: clean
cell: loss, front.* = applied | unknown
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

front = nn.Sequential(nn.Linear(6, 8), nn.Tanh())
optimizer = torch.optim.SGD(front.parameters(), lr=0.1)
for step in range(3):
    chunks = torch.randn(8, 6).chunk(2)
    with torch.no_grad():
        features = torch.cat([front(chunk) for chunk in chunks])
    features = features.detach().requires_grad_()
    loss = F.cross_entropy(features @ features.T, torch.arange(8))
    optimizer.zero_grad()
    loss.backward()
    for chunk, gradient in zip(chunks, features.grad.chunk(2)):
        surrogate = torch.dot(front(chunk).flatten(), gradient.flatten())
        surrogate.backward()
    optimizer.step()
