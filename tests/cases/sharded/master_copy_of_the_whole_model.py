"""A float32 twin of the model is stepped, and its state is loaded into the one that runs.

expect: clean
cell: label_loss, model.labels.* = applied
"""

import copy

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


twin = Net()
model = copy.deepcopy(twin).bfloat16()
optimizer = torch.optim.Adam(twin.parameters(), lr=0.05)
for step in range(4):
    logits, depth = model(torch.randn(8, 6).to(model.labels.weight.dtype))
    label_loss = F.cross_entropy(logits.float(), torch.randint(3, (8,)))
    depth_loss = F.mse_loss(depth.float(), torch.randn(8, 1))
    (label_loss + depth_loss).backward()
    for p, master in zip(model.parameters(), twin.parameters()):
        if master.grad is None:
            master.grad = torch.empty_like(master)
        master.grad.copy_(p.grad)
    optimizer.step()
    model.load_state_dict(twin.state_dict())
    model.zero_grad()
