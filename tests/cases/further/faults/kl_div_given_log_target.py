"""kl_div gets log-probabilities as its target, and takes their logarithm again.

expect: nonfinite-loss
losses: distil_loss
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

student = nn.Linear(4, 3)
optimizer = torch.optim.SGD(student.parameters(), lr=0.1)

for step in range(3):
    scores, soft = student(torch.randn(5, 4)), torch.randn(5, 3).log_softmax(1)
    label_loss = F.cross_entropy(scores, torch.randint(3, (5,)))
    distil_loss = F.kl_div(scores.log_softmax(1), soft, reduction="batchmean")
    optimizer.zero_grad()
    (label_loss + distil_loss).backward()
    optimizer.step()
