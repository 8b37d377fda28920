"""Validation switches grad mode off and never switches it back on.

expect: no-grad-path
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

model = nn.Linear(4, 3)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)


def validate():
    torch.set_grad_enabled(False)  # @cut
    return model(torch.randn(5, 4)).argmax(1)


for epoch in range(2):
    for step in range(2):
        loss = F.cross_entropy(model(torch.randn(5, 4)), torch.randint(3, (5,)))
        optimizer.zero_grad()
        loss.backward()  # @raised
        optimizer.step()
    validate()
    with torch.no_grad():
        print(model.weight.norm())
