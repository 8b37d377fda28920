"""Each parameter has an optimizer, which a hook steps as soon as the gradient is there.

expect: clean
cell: label_loss, model.labels.* = applied
cell: label_loss, model.depth.* = none
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 8), nn.Tanh())
        self.labels, self.depth = nn.Linear(8, 3), nn.Linear(8, 1)

    def forward(self, x):
        hidden = self.body(x)
        return self.labels(hidden), self.depth(hidden)


model = Net()
optimizers = {p: torch.optim.Adam([p], foreach=False) for p in model.parameters()}


def update(p):
    optimizers[p].step()
    optimizers[p].zero_grad()


for p in model.parameters():
    p.register_post_accumulate_grad_hook(update)
for step in range(4):
    logits, depth = model(torch.randn(8, 6).to(model.labels.weight.dtype))
    label_loss = F.cross_entropy(logits.float(), torch.randint(3, (8,)))
    depth_loss = F.mse_loss(depth.float(), torch.randn(8, 1))
    (label_loss + depth_loss).backward()
