"""The gradients leave torch for the update, and the weights come back from NumPy.

expect: clean
cell: label_loss, model.labels.* = unknown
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
for step in range(4):
    logits, depth = model(torch.randn(8, 6).to(model.labels.weight.dtype))
    label_loss = F.cross_entropy(logits.float(), torch.randint(3, (8,)))
    depth_loss = F.mse_loss(depth.float(), torch.randn(8, 1))
    model.zero_grad()
    (label_loss + depth_loss).backward()
    for p in model.parameters():
        p.data.copy_(torch.from_numpy(p.detach().numpy() - 0.1 * p.grad.numpy()))
