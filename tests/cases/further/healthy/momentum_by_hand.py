"""Plain tensors are updated by hand with momentum, without an optimizer.

expect: clean
reaches: fit -> weight, bias
reaches: decay -> weight
"""

import torch

torch.manual_seed(0)

weight, bias = torch.randn(4, 1, requires_grad=True), torch.zeros(1, requires_grad=True)
velocities = [torch.zeros(4, 1), torch.zeros(1)]

for step in range(5):
    fit = (torch.randn(6, 4) @ weight + bias - torch.randn(6, 1)).square().mean()
    decay = weight.square().sum()
    (fit + 0.01 * decay).backward()
    with torch.no_grad():
        for p, velocity in zip((weight, bias), velocities):
            velocity.mul_(0.9).add_(p.grad)
            p -= 0.05 * velocity
            p.grad.zero_()
