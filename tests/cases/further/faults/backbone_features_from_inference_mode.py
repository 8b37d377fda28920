"""A frozen backbone runs under inference_mode, and the head has to save its output.

expect: inference-tensor
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

backbone, head = nn.Linear(4, 6), nn.Linear(6, 3)

with torch.inference_mode():
    features = backbone(torch.randn(5, 4))  # @created
scores = head(features)  # @raised
F.cross_entropy(scores, torch.randint(3, (5,))).backward()
