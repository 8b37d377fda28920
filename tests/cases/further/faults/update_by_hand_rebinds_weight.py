"""The update under no_grad makes a new tensor, which no longer requires grad.

expect: no-grad-path
"""

import torch

torch.manual_seed(0)

weight = torch.randn(4, requires_grad=True)

for step in range(3):
    loss = (torch.randn(5, 4) @ weight - 1).square().mean()
    loss.backward()  # @raised
    with torch.no_grad():  # @cut
        weight = weight - 0.1 * weight.grad  # @cut
