"""Each term starts as zeros and is added to in place for every scale; one target is a detached overlap.

expect: clean
reaches: box_loss -> trunk.*, box_heads.*
reaches: object_loss -> trunk.*, object_heads.*
applied: optimizer <- box_loss, object_loss
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

trunk = nn.Linear(4, 6)
box_heads = nn.ModuleList(nn.Linear(6, 2) for _ in range(2))
object_heads = nn.ModuleList(nn.Linear(6, 1) for _ in range(2))
optimizer = torch.optim.SGD([*trunk.parameters(), *box_heads.parameters(), *object_heads.parameters()], lr=0.01)


def compute_loss(hidden, sizes):
    box_loss, object_loss = torch.zeros(1), torch.zeros(1)
    for box_head, object_head in zip(box_heads, object_heads):
        guess = box_head(hidden).sigmoid()
        overlap = torch.min(guess, sizes).prod(1) / torch.max(guess, sizes).prod(1)
        box_loss += (1 - overlap).mean()
        object_loss += F.binary_cross_entropy_with_logits(object_head(hidden)[:, 0], overlap.detach())
    box_loss *= 0.05
    object_loss *= 0.7
    return (box_loss + object_loss) * len(hidden), torch.cat((box_loss, object_loss)).detach()


running = torch.zeros(2)
for step in range(4):
    loss, items = compute_loss(trunk(torch.randn(5, 4)).relu(), torch.rand(5, 2))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    running = (running * step + items) / (step + 1)
