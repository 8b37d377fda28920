"""The linear probe's loss is meant for the probe alone, but its input is not detached.

expect: unexpected-flow
options: expect={"readout_loss": "readout"}
parameters: backbone.*
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

backbone, readout = nn.Linear(4, 4), nn.Linear(4, 3)
optimizer = torch.optim.Adam([*backbone.parameters(), *readout.parameters()])

for step in range(3):
    x = torch.randn(5, 4)
    hidden = backbone(x)
    rebuild_loss = F.mse_loss(hidden, x)
    readout_loss = F.cross_entropy(readout(hidden), torch.randint(3, (5,)))
    optimizer.zero_grad()
    (rebuild_loss + readout_loss).backward()  # @backward
    optimizer.step()  # @step
