"""The style target keeps the graph by which it was computed.

expect: graph-freed
losses: style_loss
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

features = nn.Sequential(nn.Linear(6, 4), nn.Tanh())
image = torch.rand(3, 6, requires_grad=True)
optimizer = torch.optim.Adam([image])
target = features(torch.rand(3, 6))

for step in range(3):
    style_loss = F.mse_loss(features(image), target)  # @link
    smoothness = image.diff().abs().mean()
    optimizer.zero_grad()
    (style_loss + smoothness).backward()  # @freed @raised
    optimizer.step()
