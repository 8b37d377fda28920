"""The head is built when the first batch shows its width, after the optimizer.

expect: unowned-parameter
parameters: model.head.*
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv1d(1, 2, 3), None

    def forward(self, x):
        flat = self.conv(x).flatten(1)
        if self.head is None:
            self.head = nn.Linear(flat.shape[1], 3)
        return self.head(flat)


model = Net()
optimizer = torch.optim.Adam(model.parameters())

for step in range(3):
    loss = F.cross_entropy(model(torch.randn(5, 1, 6)), torch.randint(3, (5,)))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
