"""The state is detached between chunks, and the learned first state is reached only by each sequence's first chunk.

expect: clean
reaches: chunk_loss -> cell.*, head.*, first_state
applied: optimizer <- chunk_loss
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)

cell, head, first_state = nn.GRUCell(2, 4), nn.Linear(4, 2), nn.Parameter(torch.zeros(1, 4))
optimizer = torch.optim.Adam([*cell.parameters(), *head.parameters(), first_state])

for sequence in torch.randn(2, 13, 3, 2):
    state = first_state.expand(3, 4)
    for start in range(0, 12, 3):
        chunk_loss = 0
        for t in range(start, start + 3):
            state = cell(sequence[t], state)
            chunk_loss += F.mse_loss(head(state), sequence[t + 1])
        optimizer.zero_grad()
        chunk_loss.backward()
        optimizer.step()
        state = state.detach()
