"""The hidden layers sit in a Python list, so parameters() misses them.

expect: unowned-parameter
parameters: model.layers*
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = [nn.Linear(4, 4) for _ in range(2)]
        self.head = nn.Linear(4, 3)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x).tanh()
        return self.head(x)


model = Stack()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for step in range(3):
    loss = F.cross_entropy(model(torch.randn(5, 4)), torch.randint(3, (5,)))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
