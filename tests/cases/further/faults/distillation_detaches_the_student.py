"""The student's features are detached in place of the teacher's.

expect: dead-loss
losses: hint_loss
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

teacher, student = nn.Linear(4, 3), nn.Linear(4, 3)
optimizer = torch.optim.Adam(student.parameters())

for step in range(3):
    x = torch.randn(5, 4)
    scores = student(x)
    label_loss = F.cross_entropy(scores, torch.randint(3, (5,)))
    hint_loss = F.mse_loss(teacher(x), scores.detach())  # @cut
    optimizer.zero_grad()
    (label_loss + hint_loss).backward()
    optimizer.step()
