"""L-BFGS optimises an image, clamped inside the closure, through a network that nobody froze or trains.

expect: clean
reaches: style_loss -> image, features.*
applied: optimizer <- content_loss, style_loss, smoothness
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

features = nn.Sequential(nn.Conv2d(1, 3, 3), nn.Tanh()).eval()
content, style = torch.rand(2, 1, 6, 6)
image = content.clone().requires_grad_()
optimizer = torch.optim.LBFGS([image], max_iter=3)


def gram(maps):
    return maps.flatten(1) @ maps.flatten(1).T


content_target, style_target = features(content).detach(), gram(features(style)).detach()


def closure():
    image.data.clamp_(0, 1)
    optimizer.zero_grad()
    maps = features(image)
    content_loss = F.mse_loss(maps, content_target)
    style_loss = F.mse_loss(gram(maps), style_target)
    smoothness = image.diff().abs().mean()
    total = content_loss + 10 * style_loss + 0.1 * smoothness
    total.backward()
    return total


for step in range(4):
    optimizer.step(closure)
