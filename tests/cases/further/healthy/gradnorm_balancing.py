"""The task weights drop the total's gradient and take that of a loss on gradient norms.

expect: clean
reaches: balance_loss -> task_weights
applied: weight_opt <- balance_loss
applied: model_opt <- depth_loss, class_loss
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

trunk, depth_head, class_head = nn.Linear(4, 6), nn.Linear(6, 1), nn.Linear(6, 3)
task_weights = nn.Parameter(torch.ones(2))
model_opt = torch.optim.Adam([*trunk.parameters(), *depth_head.parameters(), *class_head.parameters()])
weight_opt = torch.optim.Adam([task_weights])

for step in range(4):
    hidden = trunk(torch.randn(5, 4)).tanh()
    depth_loss = F.mse_loss(depth_head(hidden), torch.randn(5, 1))
    class_loss = F.cross_entropy(class_head(hidden), torch.randint(3, (5,)))
    total = (task_weights * torch.stack([depth_loss, class_loss])).sum()
    model_opt.zero_grad()
    total.backward(retain_graph=True)
    slopes = [torch.autograd.grad(task, trunk.weight, retain_graph=True)[0] for task in (depth_loss, class_loss)]
    norms = task_weights * torch.stack([slope.norm() for slope in slopes])
    balance_loss = (norms - norms.mean().detach()).abs().sum()
    task_weights.grad = torch.autograd.grad(balance_loss, task_weights)[0]
    weight_opt.step()
    model_opt.step()
    task_weights.data = 2 * task_weights.data / task_weights.data.sum()
