"""torch.where hides a division by zero in the forward only; the update is by hand.

expect: nonfinite-gradient
"""

import torch

torch.manual_seed(0)

weight = torch.randn(4, requires_grad=True)
counts = torch.tensor([2.0, 0.0, 1.0])

for step in range(3):
    sums = torch.randn(3, 4) @ weight
    means = sums / counts  # @origin
    loss = torch.where(counts > 0, means, 0).square().sum()
    loss.backward()
    with torch.no_grad():
        weight -= 0.1 * weight.grad
    weight.grad = None
