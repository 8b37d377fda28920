"""Client copies train with their own optimizers, and the server takes their mean.

expect: clean
reaches: local_loss -> client*
"""

import copy

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

server = nn.Linear(4, 2)


def train_client():
    client = copy.deepcopy(server)
    optimizer = torch.optim.SGD(client.parameters(), lr=0.1)
    for step in range(2):
        local_loss = F.cross_entropy(client(torch.randn(5, 4)), torch.randint(2, (5,)))
        proximal = sum((p - q).square().sum() for p, q in zip(client.parameters(), server.parameters()))
        optimizer.zero_grad()
        (local_loss + 0.01 * proximal).backward()
        optimizer.step()
    return client.state_dict()


for meeting in range(3):
    states = [train_client() for _ in range(2)]
    server.load_state_dict({key: (states[0][key] + states[1][key]) / 2 for key in states[0]})
