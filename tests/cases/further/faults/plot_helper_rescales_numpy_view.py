"""A plotting helper rescales the output through a NumPy view before the backward.

expect: untracked-write
options: deep=True
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

decoder = nn.Linear(2, 4)
optimizer = torch.optim.SGD(decoder.parameters(), lr=0.001)

for step in range(2):
    image = decoder(torch.randn(3, 2)).sigmoid()  # @saved
    loss = F.mse_loss(image, torch.rand(3, 4))  # @saved
    pixels = image.detach().numpy()
    pixels *= 255
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
