"""A custom Function flips the domain loss's gradient on its way into the features.

expect: clean
reaches: label_loss -> features.*, labeller.*
reaches: domain_loss -> features.*, domain_head.*
applied: domain_opt <- domain_loss
applied: main_opt <- label_loss, domain_loss
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength = strength
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -ctx.strength * grad, None


features, labeller, domain_head = nn.Linear(4, 6), nn.Linear(6, 3), nn.Linear(6, 2)
main_opt = torch.optim.SGD([*features.parameters(), *labeller.parameters()], lr=0.1)
domain_opt = torch.optim.SGD(domain_head.parameters(), lr=0.1)

for step in range(3):
    hidden = features(torch.randn(8, 4)).relu()
    label_loss = F.cross_entropy(labeller(hidden[:4]), torch.randint(3, (4,)))
    domain_loss = F.cross_entropy(domain_head(Reverse.apply(hidden, 0.3)), torch.arange(8) // 4)
    main_opt.zero_grad()
    domain_opt.zero_grad()
    label_loss.backward(retain_graph=True)
    domain_loss.backward()
    main_opt.step()
    domain_opt.step()
