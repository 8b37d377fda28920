"""A correlation is computed in NumPy and added as a number.

expect: dead-loss
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

model = nn.Linear(4, 1)
optimizer = torch.optim.Adam(model.parameters())

for step in range(3):
    output, target = model(torch.randn(8, 4))[:, 0], torch.randn(8)
    guess = output.detach().numpy()  # @cut
    correlation = np.corrcoef(guess, target.numpy())[0, 1]
    fit = F.mse_loss(output, target)
    print(round(fit.item(), 3))
    loss = fit + 0.5 * (1 - correlation)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
