"""Pseudo-labels are made under inference_mode and handed to the criterion.

expect: inference-tensor
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

model = nn.Linear(4, 3)


@torch.inference_mode()
def label(x):
    scores = model(x)
    return scores.argmax(1)  # @created


x = torch.randn(5, 4)
labels = label(x)
loss = F.cross_entropy(model(x + 0.1), labels)  # @raised
loss.backward()
