"""The outer optimizer's gradient is the distance that a worker copy has moved.

expect: clean
reaches: task_loss -> worker.*
applied: inner_opt <- task_loss
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

model, worker = nn.Linear(3, 1), nn.Linear(3, 1)
outer_opt = torch.optim.SGD(model.parameters(), lr=0.5)
inner_opt = torch.optim.SGD(worker.parameters(), lr=0.1)

for task in range(3):
    worker.load_state_dict(model.state_dict())
    for inner in range(3):
        task_loss = F.mse_loss(worker(torch.randn(4, 3)), torch.randn(4, 1))
        inner_opt.zero_grad()
        task_loss.backward()
        inner_opt.step()
    for slow, fast in zip(model.parameters(), worker.parameters()):
        if slow.grad is None:
            slow.grad = torch.zeros_like(slow)
        slow.grad.data.copy_(slow.data - fast.data)
    outer_opt.step()
