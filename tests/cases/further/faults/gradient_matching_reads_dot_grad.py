"""The loss is built from .grad, which a plain backward left without a graph.

expect: no-grad-path
"""

import torch
from torch import nn

torch.manual_seed(0)

model = nn.Linear(4, 1)
guess = torch.randn(2, 4, requires_grad=True)

model(guess).square().mean().backward()  # @cut
distance = (model.weight.grad - torch.randn(1, 4)).square().sum()  # @cut
distance.backward()  # @raised
