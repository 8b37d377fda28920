"""An encoder, a decoder and a critic: first with a common mistake, then repaired."""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from autograd_probe import probe

torch.manual_seed(0)
encoder = nn.Sequential(nn.Linear(12, 4), nn.Tanh())
decoder, critic = nn.Linear(4, 12), nn.Linear(12, 1)
model_opt = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()])
critic_opt = torch.optim.Adam(critic.parameters())
images = torch.randn(16, 12)


def train_step(repaired):
    rebuilt = decoder(encoder(images))
    pixel_loss = F.mse_loss(rebuilt, images)
    fool_loss = F.softplus(-critic(rebuilt)).mean()
    critic_loss = F.softplus(critic(rebuilt) - critic(images)).mean()
    model_loss = pixel_loss + 0.1 * fool_loss

    model_opt.zero_grad()
    model_loss.backward(retain_graph=True)
    model_opt.step()

    critic_opt.zero_grad()
    if repaired:
        critic_loss.backward(inputs=list(critic.parameters()))
    else:
        critic_loss.backward()
    critic_opt.step()


print("1. The critic's loss runs back through a decoder that has already been stepped. Torch says:\n")
try:
    with probe(log=None):
        train_step(repaired=False)
except RuntimeError as error:
    print(f"RuntimeError: {str(error).partition(':')[0]}: ...", *error.__notes__, sep="\n")

print("\n2. With the first repair it runs, and the probe shows which loss trains what:\n")
picture, page = Path("demo-flow.svg").resolve(), Path("demo-flow.html").resolve()
with probe(log=sys.stdout, save=[picture, page]):
    for _ in range(3):
        train_step(repaired=True)
print(f"The picture is in {picture}, and the whole report in {page}")
