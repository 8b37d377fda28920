"""A first backward only measures the norm in its hooks, and a second applies the clipped gradients.

expect: clean
cell: label_loss, model.labels.* = applied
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
norms, factor = [], [None]


@torch.no_grad()
def hook(_=None):
    for p in model.parameters():
        if p.grad is not None:
            if factor[0] is None:
                norms.append(p.grad.norm())
            else:
                full = p.data.float()
                full.add_(p.grad.float() * factor[0], alpha=-0.1)
                p.data = full.to(p.dtype)
            p.grad = None


for p in model.parameters():
    p.register_hook(hook)
for step in range(4):
    logits, depth = model(torch.randn(8, 6).to(model.labels.weight.dtype))
    label_loss = F.cross_entropy(logits.float(), torch.randint(3, (8,)))
    depth_loss = F.mse_loss(depth.float(), torch.randn(8, 1))
    loss = label_loss + depth_loss
    norms.clear()
    factor[0] = None
    loss.backward(retain_graph=True)
    hook()
    factor[0] = (1 / torch.stack(norms).norm()).clamp(max=1).item()
    loss.backward()
    hook()
