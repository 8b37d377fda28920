"""Two batches go into each step, the copies' gradients are clipped, and one step is skipped as for an overflow.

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


model = Net().bfloat16()
masters = [nn.Parameter(p.detach().float()) for p in model.parameters()]
optimizer = torch.optim.AdamW(masters, lr=0.05)
for step in range(10):
    logits, depth = model(torch.randn(8, 6).to(model.labels.weight.dtype))
    label_loss = F.cross_entropy(logits.float(), torch.randint(3, (8,)))
    depth_loss = F.mse_loss(depth.float(), torch.randn(8, 1))
    (label_loss + depth_loss).backward()
    for p, master in zip(model.parameters(), masters):
        master.grad = p.grad.float() if master.grad is None else master.grad.add_(p.grad)
        p.grad = None
    if step % 2:
        if step != 1:
            nn.utils.clip_grad_norm_(masters, 1.0)
            optimizer.step()
            for p, master in zip(model.parameters(), masters):
                p.data = master.data.bfloat16()
        optimizer.zero_grad()
