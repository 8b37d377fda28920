"""The multiplier's loss uses the cost as a number, and the model's loss uses the multiplier as one.

expect: clean
reaches: dual_loss -> multiplier
reaches: cost -> model.*
applied: dual_opt <- dual_loss
applied: model_opt <- fit, cost
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

model, multiplier = nn.Linear(4, 1), nn.Parameter(torch.ones(()))
model_opt, dual_opt = torch.optim.Adam(model.parameters()), torch.optim.SGD([multiplier], lr=0.01)

for step in range(4):
    output = model(torch.randn(5, 4))
    fit, cost = F.mse_loss(output, torch.randn(5, 1)), output.abs().mean()
    model_opt.zero_grad()
    ((fit + multiplier.item() * cost) / (1 + multiplier.item())).backward()
    model_opt.step()
    dual_loss = -multiplier * (cost.item() - 0.1)
    dual_opt.zero_grad()
    dual_loss.backward()
    dual_opt.step()
