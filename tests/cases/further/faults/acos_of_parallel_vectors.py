"""The cosine is exactly one, where acos has an infinite slope.

expect: nonfinite-gradient
"""

import torch
from torch import nn

torch.manual_seed(0)

direction = nn.Parameter(torch.tensor([1.0, 0.0]))
optimizer = torch.optim.SGD([direction], lr=0.1)

for step in range(2):
    cosine = torch.eye(2) @ direction
    angle = torch.acos(cosine)  # @origin
    loss = angle.mean()
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_([direction], 1.0)
    optimizer.step()
