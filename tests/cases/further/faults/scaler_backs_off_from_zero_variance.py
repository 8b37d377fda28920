"""The square root of a masked variance gives NaN at any scale, so the scaler skips every step.

expect: nonfinite-gradient
"""

import torch
from torch import nn

torch.manual_seed(0)

model = nn.Linear(4, 3)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
scaler = torch.amp.GradScaler("cpu", init_scale=4.0)

for step in range(10):
    frames = model(torch.randn(2, 4, 4)) * torch.tensor([1.0, 0.0])[:, None, None]
    deviation = frames.var(1).sqrt()  # @origin
    loss = deviation.mean()
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
