"""The graph is cut between two stages, and the gradient is carried across with backward(gradient).

expect: clean
reaches: loss -> front.*, back.*
applied: front_opt <- loss
applied: back_opt <- loss
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

front, back = nn.Linear(4, 6), nn.Linear(6, 3)
front_opt, back_opt = torch.optim.SGD(front.parameters(), lr=0.1), torch.optim.SGD(back.parameters(), lr=0.1)

for step in range(4):
    front_opt.zero_grad()
    back_opt.zero_grad()
    sent = front(torch.randn(5, 4))
    received = sent.detach().requires_grad_()
    loss = F.cross_entropy(back(received), torch.randint(3, (5,)))
    loss.backward()
    back_opt.step()
    sent.backward(received.grad)
    front_opt.step()
