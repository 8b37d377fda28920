"""An adversarial autoencoder steps its encoder with two optimizers, each on its own loss.

expect: clean
reaches: fool_loss -> encoder.*, judge.*
applied: rebuild_opt <- rebuild_loss
applied: judge_opt <- judge_loss
applied: fool_opt <- fool_loss
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

encoder, decoder, judge = nn.Linear(4, 2), nn.Linear(2, 4), nn.Linear(2, 1)
rebuild_opt = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()])
judge_opt, fool_opt = torch.optim.Adam(judge.parameters()), torch.optim.Adam(encoder.parameters())


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


for step in range(4):
    x = torch.randn(5, 4)
    rebuild_loss = F.mse_loss(decoder(encoder(x)), x)
    update(rebuild_opt, rebuild_loss)
    judge_loss = F.softplus(judge(encoder(x)) - judge(torch.randn(5, 2))).mean()
    update(judge_opt, judge_loss)
    fool_loss = F.softplus(-judge(encoder(x))).mean()
    update(fool_opt, fool_loss)
