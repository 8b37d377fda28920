"""The features are divided in place by their own norm.

expect: inplace-modified
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

encoder = nn.Linear(4, 3)

features = encoder(torch.randn(5, 4))
length = features.norm(dim=-1, keepdim=True)  # @saved
features /= length  # @saved @write
loss = F.cross_entropy(features @ torch.randn(3, 5), torch.arange(5))
loss.backward()  # @raised
