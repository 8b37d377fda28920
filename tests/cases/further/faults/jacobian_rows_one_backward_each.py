"""Each class score is backpropagated in turn without retaining the graph.

expect: graph-freed
"""

import torch
from torch import nn

torch.manual_seed(0)

model = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 3))
x = torch.randn(4, requires_grad=True)

scores, rows = model(x), []
for index in range(3):
    score = scores[index]  # @link
    score.backward()  # @freed @raised
    rows.append(x.grad.clone())
    x.grad = None
