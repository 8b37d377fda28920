"""The attack helper calls zero_grad after the clean loss has been backpropagated.

expect: gradient-discarded
parameters: model.*
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

model = nn.Linear(4, 3)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)


def perturb(x, y):
    x = x.clone().requires_grad_()
    model.zero_grad()  # @cleared
    (slope,) = torch.autograd.grad(F.cross_entropy(model(x), y), x)
    return (x + 0.1 * slope.sign()).detach()


for step in range(3):
    x, y = torch.randn(5, 4), torch.randint(3, (5,))
    optimizer.zero_grad()
    clean_loss = F.cross_entropy(model(x), y)
    clean_loss.backward()
    robust_loss = F.cross_entropy(model(perturb(x, y)), y)
    robust_loss.backward()
    optimizer.step()
