"""The backward of eigh divides by the gap between equal eigenvalues.

expect: nonfinite-gradient
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

matrix = nn.Parameter(torch.eye(3))
optimizer = torch.optim.SGD([matrix], lr=0.1)

_, vectors = torch.linalg.eigh(matrix @ matrix.T)  # @origin
loss = F.mse_loss(vectors, torch.randn(3, 3))
loss.backward()
optimizer.step()
