"""A rotation matrix is built with torch.tensor from functions of the learned angle.

expect: no-grad-path
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

angle = nn.Parameter(torch.tensor(0.3))
points = torch.randn(5, 2)

cos, sin = angle.cos(), angle.sin()
rotation = torch.tensor([[cos, -sin], [sin, cos]])  # @cut
loss = F.mse_loss(points @ rotation, points.flip(1))
loss.backward()  # @raised
