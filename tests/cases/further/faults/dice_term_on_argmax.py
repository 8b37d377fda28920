"""The Dice term is computed from the argmax, so only the cross-entropy trains.

expect: dead-loss
losses: dice_loss
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

model = nn.Linear(4, 2)
optimizer = torch.optim.Adam(model.parameters())

for step in range(3):
    scores, mask = model(torch.randn(8, 4)), torch.randint(2, (8,))
    predicted = scores.argmax(1)  # @cut
    dice_loss = 1 - (2 * (predicted * mask).sum() + 1) / (predicted.sum() + mask.sum() + 1)
    pixel_loss = F.cross_entropy(scores, mask)
    optimizer.zero_grad()
    (pixel_loss + dice_loss).backward()
    optimizer.step()
