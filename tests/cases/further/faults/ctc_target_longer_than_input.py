"""One transcript is longer than its audio, so the alignment term is infinite.

expect: nonfinite-loss
losses: align
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

model = nn.Linear(4, 5)
optimizer = torch.optim.Adam(model.parameters())

for length in (2, 2, 4):
    log_probs = model(torch.randn(3, 1, 4)).log_softmax(2)
    losses = {
        "align": F.ctc_loss(log_probs, torch.arange(1, length + 1)[None], [3], [length]),
        "smooth": -log_probs.mean(),
    }
    optimizer.zero_grad()
    sum(losses.values()).backward()
    optimizer.step()
