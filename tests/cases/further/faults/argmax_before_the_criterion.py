"""The criterion gets the predicted class in place of the scores.

expect: no-grad-path
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

model = nn.Linear(4, 3)

scores = model(torch.randn(5, 4))
_, predicted = torch.max(scores, 1)  # @cut
loss = F.mse_loss(predicted.float(), torch.randint(3, (5,)).float())
loss.backward()  # @raised
