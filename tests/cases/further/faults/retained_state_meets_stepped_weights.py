"""retain_graph=True keeps the carried state's graph, whose weights have been stepped since.

expect: inplace-modified
parameters: recur.weight
"""

import torch
from torch import nn

torch.manual_seed(0)

embed, recur = nn.Linear(2, 4), nn.Linear(4, 4)
optimizer = torch.optim.SGD([*embed.parameters(), *recur.parameters()], lr=0.1)
state = torch.zeros(3, 4)

for step in range(3):
    state = recur(state + embed(torch.randn(3, 2))).tanh()  # @saved
    loss = state.square().mean()
    optimizer.zero_grad()
    loss.backward(retain_graph=True)  # @raised
    optimizer.step()  # @write
