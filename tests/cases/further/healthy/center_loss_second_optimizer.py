"""The centres have their own optimizer, and their gradient is rescaled between the two steps.

expect: clean
reaches: center_loss -> encoder.*, centres
applied: centre_opt <- center_loss
applied: model_opt <- class_loss, center_loss
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

encoder, head, centres = nn.Linear(4, 2), nn.Linear(2, 3), nn.Parameter(torch.randn(3, 2))
model_opt = torch.optim.SGD([*encoder.parameters(), *head.parameters()], lr=0.1)
centre_opt = torch.optim.SGD([centres], lr=0.5)

for step in range(3):
    labels, hidden = torch.randint(3, (6,)), encoder(torch.randn(6, 4))
    class_loss = F.cross_entropy(head(hidden), labels)
    center_loss = (hidden - centres[labels]).square().sum(1).mean()
    loss = class_loss
    loss = loss + 0.01 * center_loss
    model_opt.zero_grad(set_to_none=False)
    centre_opt.zero_grad(set_to_none=False)
    loss.backward()
    model_opt.step()
    centres.grad.data *= 100
    centre_opt.step()
