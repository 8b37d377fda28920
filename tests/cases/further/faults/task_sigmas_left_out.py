"""Two bare tensors weigh the terms, and the optimizer has neither.

expect: unowned-parameter
parameters: depth_sigma, class_sigma
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

model = nn.Linear(4, 4)
depth_sigma, class_sigma = torch.ones(1, requires_grad=True), torch.ones(1, requires_grad=True)
optimizer = torch.optim.Adam(model.parameters())

for step in range(3):
    output = model(torch.randn(5, 4))
    depth_loss = F.mse_loss(output[:, 0], torch.randn(5))
    class_loss = F.cross_entropy(output[:, 1:], torch.randint(3, (5,)))
    total = depth_loss / (2 * depth_sigma**2) + class_loss / class_sigma**2 + torch.log(depth_sigma * class_sigma)
    optimizer.zero_grad()
    total.backward()
    optimizer.step()
