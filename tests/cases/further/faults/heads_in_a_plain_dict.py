"""The task heads sit in a Python dict and take turns.

expect: unowned-parameter
parameters: model.heads*
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Tasks(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Linear(4, 6)
        self.heads = {"age": nn.Linear(6, 1), "height": nn.Linear(6, 1)}

    def forward(self, x, task):
        return self.heads[task](self.trunk(x).relu())


model = Tasks()
optimizer = torch.optim.Adam(model.parameters())

for task in ["age", "height"] * 3:
    loss = F.mse_loss(model(torch.randn(5, 4), task), torch.randn(5, 1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
