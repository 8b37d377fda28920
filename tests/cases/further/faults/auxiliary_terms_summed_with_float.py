"""A helper sums the auxiliary terms with float(), and the total is added in place.

expect: dead-loss
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

router = nn.Linear(4, 3)
optimizer = torch.optim.Adam(router.parameters())


def imbalance(gates):
    total = 0.0
    for share in gates.mean(0):
        total += float(share**2)  # @cut
    return total


for step in range(3):
    scores = router(torch.randn(5, 4))
    loss = F.cross_entropy(scores, torch.randint(3, (5,)))
    loss += 0.1 * imbalance(scores.softmax(1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
