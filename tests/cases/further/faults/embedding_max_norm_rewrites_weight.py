"""A lookup with max_norm rescales the table in place after a product has saved it.

expect: inplace-modified
parameters: table.weight
"""

import torch
from torch import nn

torch.manual_seed(0)

table, query = nn.Embedding(6, 3, max_norm=1.0), nn.Linear(4, 3)

scores = query(torch.randn(2, 4)) @ table.weight.T  # @saved
chosen = table(torch.tensor([1, 2]))  # @write
loss = scores.logsumexp(1).mean() - chosen.mean()
loss.backward()  # @raised
