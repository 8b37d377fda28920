"""A hook collects activations for a sparsity term, and the list is never emptied.

expect: graph-freed
losses: sparsity
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

model = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
activations = []
model[1].register_forward_hook(lambda module, inputs, output: activations.append(output))

for step in range(3):
    fit = F.mse_loss(model(torch.randn(5, 4)), torch.randn(5, 1))
    sparsity = torch.cat(activations).abs().mean()  # @link
    optimizer.zero_grad()
    (fit + sparsity).backward()  # @freed @raised
    optimizer.step()
