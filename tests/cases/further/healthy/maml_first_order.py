"""A copy adapts to each task, and its query gradient is handed to the original.

expect: clean
reaches: query_loss -> learner.*, model.*
applied: meta_opt <- query_loss
applied: inner_opt <- support_loss
"""

import copy

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

model = nn.Sequential(nn.Linear(2, 6), nn.Tanh(), nn.Linear(6, 1))
meta_opt = torch.optim.Adam(model.parameters())

for step in range(4):
    x, y = torch.randn(8, 2), torch.randn(8, 1)
    learner = copy.deepcopy(model)
    inner_opt = torch.optim.SGD(learner.parameters(), lr=0.1)
    for inner in range(2):
        support_loss = F.mse_loss(learner(x[:4]), y[:4])
        support_loss.backward()
        inner_opt.step()
        inner_opt.zero_grad()
    query_loss = F.mse_loss(learner(x[4:]), y[4:])
    query_loss.backward()
    for slow, fast in zip(model.parameters(), learner.parameters()):
        slow.grad = fast.grad.clone()
    meta_opt.step()
    meta_opt.zero_grad()
