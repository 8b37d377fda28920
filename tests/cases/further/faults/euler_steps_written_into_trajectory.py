"""Each state is written into the tensor from which the previous one was read.

expect: inplace-modified
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

rate = nn.Parameter(torch.tensor(0.5))
path = torch.ones(5)

for t in range(4):
    change = rate * path[t]  # @saved
    path[t + 1] = path[t] - 0.1 * change  # @write
loss = F.mse_loss(path, torch.linspace(1, 0, 5))
loss.backward()  # @raised
