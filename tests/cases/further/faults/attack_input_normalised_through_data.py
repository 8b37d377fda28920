"""The preprocessing reads the image through .data, so the attack finds no path to it.

expect: unused-input
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

model = nn.Linear(4, 3)
image = torch.rand(5, 4, requires_grad=True)

normalised = (image.data - 0.5) / 0.25  # @cut
loss = F.cross_entropy(model(normalised), torch.randint(3, (5,)))
(slope,) = torch.autograd.grad(loss, image)  # @raised
