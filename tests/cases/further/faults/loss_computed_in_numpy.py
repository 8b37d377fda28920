"""The loss is computed in NumPy and converted back.

expect: no-grad-path
"""

import numpy as np
import torch
from torch import nn

torch.manual_seed(0)

model = nn.Linear(4, 1)


def mean_error(output, target):
    guess = output.detach().cpu().numpy()  # @cut
    error = np.abs(guess - target.numpy()).mean()
    return torch.as_tensor(error)  # @cut


output = model(torch.randn(5, 4))
print(output.detach().shape)
loss = mean_error(output, torch.randn(5, 1))
loss.backward()  # @raised
