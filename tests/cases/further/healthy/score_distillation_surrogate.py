"""The target of the loss is the render itself, detached and moved along a frozen model's advice.

expect: clean
reaches: distil_loss -> scene.*
applied: optimizer <- distil_loss
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

scene, denoiser = nn.Linear(2, 4), nn.Linear(4, 4)
optimizer = torch.optim.Adam(scene.parameters())

for step in range(4):
    render, noise = scene(torch.randn(5, 2)), torch.randn(5, 4)
    with torch.no_grad():
        advice = denoiser(render + noise) - noise
    distil_loss = 0.5 * F.mse_loss(render, (render - advice).detach())
    optimizer.zero_grad()
    distil_loss.backward()
    optimizer.step()
