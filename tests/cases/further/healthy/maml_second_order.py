"""The inner step is differentiated through, and only the query loss is applied.

expect: clean
reaches: query_loss -> model.*
applied: meta_opt <- query_loss
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call

torch.manual_seed(0)

model = nn.Sequential(nn.Linear(2, 6), nn.Tanh(), nn.Linear(6, 1))
meta_opt = torch.optim.Adam(model.parameters())

for step in range(4):
    meta_opt.zero_grad()
    for task in range(2):
        x, y = torch.randn(8, 2), torch.randn(8, 1)
        fast = dict(model.named_parameters())
        for inner in range(2):
            support_loss = F.mse_loss(functional_call(model, fast, x[:4]), y[:4])
            grads = torch.autograd.grad(support_loss, list(fast.values()), create_graph=True)
            fast = {name: w - 0.1 * g for (name, w), g in zip(fast.items(), grads)}
        query_loss = F.mse_loss(functional_call(model, fast, x[4:]), y[4:])
        query_loss.backward()
    meta_opt.step()
