"""The adapted weight is wrapped in a Parameter, which cuts it from the original.

expect: unused-input
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

model, learner = nn.Linear(3, 1, bias=False), nn.Linear(3, 1, bias=False)
x, y = torch.randn(6, 3), torch.randn(6, 1)

(slope,) = torch.autograd.grad(F.mse_loss(model(x), y), model.weight, create_graph=True)
learner.weight = nn.Parameter(model.weight - 0.1 * slope)  # @cut
query_loss = F.mse_loss(learner(x), y)
torch.autograd.grad(query_loss, model.weight)  # @raised
