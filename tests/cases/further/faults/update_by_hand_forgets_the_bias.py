"""An update by hand zeroes the weight's gradient and forgets the bias's.

expect: stale-gradient
parameters: bias
"""

import torch

torch.manual_seed(0)

weight, bias = torch.randn(4, requires_grad=True), torch.zeros(1, requires_grad=True)

for step in range(4):
    loss = (torch.randn(5, 4) @ weight + bias - 1).square().mean()
    loss.backward()
    weight.data -= 0.1 * weight.grad.data
    bias.data -= 0.1 * bias.grad.data  # @step
    weight.grad.data.zero_()
