"""The block is put in eval mode before the backward, so the recomputation skips its dropout.

expect: checkpoint-mismatch
"""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

torch.manual_seed(0)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.drop, self.second = nn.Linear(4, 6), nn.Dropout(0.5), nn.Linear(6, 1)

    def forward(self, x):
        hidden = self.first(x)
        hidden = self.drop(hidden)  # @saved
        return self.second(hidden)  # @saved


block = Block()
loss = checkpoint(block, torch.randn(5, 4), use_reentrant=False).square().mean()
block.eval()
loss.backward()  # @raised
