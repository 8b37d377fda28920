"""The temperature is not detached in the actor's loss, and is cleared only after its own step.

expect: gradient-leak
parameters: log_alpha
"""

import torch
from torch import nn

torch.manual_seed(0)

actor, log_alpha = nn.Linear(4, 2), torch.zeros((), requires_grad=True)
actor_opt, alpha_opt = torch.optim.Adam(actor.parameters()), torch.optim.Adam([log_alpha])

for step in range(3):
    log_probs = actor(torch.randn(5, 4)).log_softmax(1)
    actor_loss = (log_probs.exp() * (log_alpha.exp() * log_probs - torch.randn(5, 2))).mean()
    actor_opt.zero_grad()
    actor_loss.backward()  # @leak
    actor_opt.step()
    alpha_loss = -log_alpha * (log_probs.detach().mean() + 1)
    alpha_loss.backward()
    alpha_opt.step()  # @step
    alpha_opt.zero_grad()
