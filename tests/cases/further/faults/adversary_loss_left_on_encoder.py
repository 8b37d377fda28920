"""The adversary's own loss runs back into the encoder, whose step then applies it with the task loss.

expect: gradient-leak
parameters: encoder.*
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

encoder, head, adversary = nn.Linear(4, 6), nn.Linear(6, 3), nn.Linear(6, 2)
main_opt = torch.optim.Adam([*encoder.parameters(), *head.parameters()])
adversary_opt = torch.optim.Adam(adversary.parameters())

for step in range(3):
    x = torch.randn(5, 4)
    main_opt.zero_grad()
    adversary_opt.zero_grad()
    adversary_loss = F.cross_entropy(adversary(encoder(x)), torch.randint(2, (5,)))
    adversary_loss.backward()  # @leak
    adversary_opt.step()
    task_loss = F.cross_entropy(head(encoder(x)), torch.randint(3, (5,)))
    task_loss.backward()
    main_opt.step()  # @step
