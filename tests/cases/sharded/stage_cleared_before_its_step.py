"""The first stage's gradient is passed on, but cleared before its step.

expect: gradient-discarded
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

front, back = nn.Linear(6, 8), nn.Linear(8, 3)
front_opt, back_opt = torch.optim.SGD(front.parameters(), lr=0.1), torch.optim.SGD(back.parameters(), lr=0.1)
for step in range(4):
    hidden = front(torch.randn(8, 6))
    received = hidden.detach().requires_grad_()
    loss = F.cross_entropy(back(received), torch.randint(3, (8,)))
    back_opt.zero_grad()
    loss.backward()
    back_opt.step()
    hidden.backward(received.grad)
    front_opt.zero_grad()
    front_opt.step()
