"""Gradients that only estimate importance are squared and cleared; the penalty then uses detached old weights.

expect: clean
reaches: anchor_penalty -> model.*
applied: optimizer <- task_loss, anchor_penalty
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

model = nn.Linear(4, 3)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

for task in range(3):
    anchors = [p.detach().clone() for p in model.parameters()]
    importance = [torch.zeros_like(p) for p in anchors]
    for sample in torch.randn(3, 4):
        model.zero_grad()
        surprise = -model(sample).log_softmax(0).max()
        surprise.backward()
        for total, p in zip(importance, model.parameters()):
            total += p.grad.data**2
    for step in range(2):
        task_loss = F.cross_entropy(model(torch.randn(5, 4)), torch.randint(3, (5,)))
        anchor_penalty = sum((w * (p - a) ** 2).sum() for w, p, a in zip(importance, model.parameters(), anchors))
        optimizer.zero_grad()
        (task_loss + anchor_penalty).backward()
        optimizer.step()
