"""The forces come from grad() without create_graph, and are all that the loss uses.

expect: no-grad-path
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

energy = nn.Sequential(nn.Linear(3, 6), nn.SiLU(), nn.Linear(6, 1))
positions = torch.randn(5, 3, requires_grad=True)

forces = -torch.autograd.grad(energy(positions).sum(), positions, retain_graph=True)[0]  # @cut
loss = F.mse_loss(forces, torch.randn(5, 3))
loss.backward()  # @raised
