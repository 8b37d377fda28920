"""One class holds four networks, the fakes and the losses, and freezes the judges while the painters train.

expect: clean
reaches: loss_fool_a -> *to_a.*
reaches: loss_cycle -> *to_a.*, *to_b.*
reaches: loss_judge_a -> *judge_a.*
reaches: loss_judge_b -> *judge_b.*
applied: model.painter_opt <- loss_fool_a, loss_fool_b, loss_cycle
applied: model.judge_opt <- loss_judge_a, loss_judge_b
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class CycleModel:
    def __init__(self):
        self.to_a, self.to_b = nn.Linear(3, 3), nn.Linear(3, 3)
        self.judge_a, self.judge_b = nn.Linear(3, 1), nn.Linear(3, 1)
        self.painter_opt = torch.optim.Adam([*self.to_a.parameters(), *self.to_b.parameters()])
        self.judge_opt = torch.optim.Adam([*self.judge_a.parameters(), *self.judge_b.parameters()])

    def judge(self, net, real, fake):
        return 0.5 * ((net(real) - 1).square().mean() + net(fake.detach()).square().mean())

    def optimize(self, a, b):
        self.fake_a, self.fake_b = self.to_a(b), self.to_b(a)
        for net in (self.judge_a, self.judge_b):
            net.requires_grad_(False)
        self.painter_opt.zero_grad()
        self.loss_fool_a = (self.judge_a(self.fake_a) - 1).square().mean()
        self.loss_fool_b = (self.judge_b(self.fake_b) - 1).square().mean()
        self.loss_cycle = F.l1_loss(self.to_a(self.fake_b), a) * 10
        self.loss_identity = 0
        self.loss_painters = self.loss_fool_a + self.loss_fool_b + self.loss_cycle + self.loss_identity
        self.loss_painters.backward()
        self.painter_opt.step()
        for net in (self.judge_a, self.judge_b):
            net.requires_grad_(True)
        self.judge_opt.zero_grad()
        self.loss_judge_a = self.judge(self.judge_a, a, self.fake_a)
        self.loss_judge_a.backward()
        self.loss_judge_b = self.judge(self.judge_b, b, self.fake_b)
        self.loss_judge_b.backward()
        self.judge_opt.step()


model = CycleModel()
for step in range(4):
    model.optimize(torch.randn(4, 3), torch.randn(4, 3))
