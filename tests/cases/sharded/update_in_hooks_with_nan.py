"""The square root of zero spoils a gradient, which a hook subtracts from its weight.

expect: nonfinite-gradient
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


def update(p):
    p.data.add_(p.grad, alpha=-0.1)
    p.grad = None


for p in model.parameters():
    p.register_post_accumulate_grad_hook(update)
for step in range(3):
    logits, depth = model(torch.randn(8, 6).to(model.labels.weight.dtype))
    label_loss = F.cross_entropy(logits.float(), torch.randint(3, (8,)))
    depth_loss = F.mse_loss(depth.float(), torch.randn(8, 1))
    spread = (depth * (step < 2)).square().sum().sqrt()  # @origin
    (label_loss + depth_loss + spread).backward()
