"""The optimizer owns single-precision copies, which take the model's gradients and are copied back.

expect: clean
reaches: loss -> model.*, masters*
applied: optimizer <- loss
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1)).bfloat16()
masters = [p.detach().float().requires_grad_() for p in model.parameters()]
optimizer = torch.optim.SGD(masters, lr=0.1)

for step in range(4):
    loss = F.mse_loss(model(torch.randn(5, 4).bfloat16()).float(), torch.randn(5, 1))
    model.zero_grad()
    (loss * 128).backward()
    for master, p in zip(masters, model.parameters()):
        if master.grad is None:
            master.grad = torch.empty_like(master)
        master.grad.data.copy_(p.grad.data)
        master.grad.data.div_(128)
    optimizer.step()
    for master, p in zip(masters, model.parameters()):
        p.data.copy_(master.data)
