"""A moving average updates the teacher with a foreach call while the loss still needs its weights.

expect: inplace-modified
parameters: teacher.weight
"""

import copy

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

trunk, student = nn.Linear(4, 4), nn.Linear(4, 3)
teacher = copy.deepcopy(student).requires_grad_(False)

hidden = trunk(torch.randn(5, 4))
goal = teacher(hidden)  # @saved
loss = F.mse_loss(student(hidden), goal)
with torch.no_grad():
    torch._foreach_lerp_(list(teacher.parameters()), list(student.parameters()), 0.01)  # @write
loss.backward()  # @raised
