"""A criterion module learns a log variance for each task, and has its own optimizer.

expect: clean
reaches: total -> trunk.*, depth_head.*, class_head.*, weigh.log_vars
applied: head_opt <- depth_loss
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Uncertainty(nn.Module):
    def __init__(self):
        super().__init__()
        self.log_vars = nn.Parameter(torch.zeros(2))

    def forward(self, *losses):
        return sum(torch.exp(-self.log_vars[i]) * loss + self.log_vars[i] for i, loss in enumerate(losses))


trunk, depth_head, class_head, weigh = nn.Linear(4, 6), nn.Linear(6, 1), nn.Linear(6, 3), Uncertainty()
head_opt = torch.optim.Adam(depth_head.parameters())
rest_opt = torch.optim.Adam([*trunk.parameters(), *class_head.parameters(), *weigh.parameters()])

for step in range(3):
    hidden = trunk(torch.randn(5, 4)).tanh()
    depth_loss = F.mse_loss(depth_head(hidden), torch.randn(5, 1))
    class_loss = F.cross_entropy(class_head(hidden), torch.randint(3, (5,)))
    total = weigh(depth_loss, class_loss)
    total.backward()
    for optimizer in (head_opt, rest_opt):
        optimizer.step()
        optimizer.zero_grad()
