"""A custom Function saves its output, which the caller then scales in place.

expect: inplace-modified
"""

import torch
from torch import nn

torch.manual_seed(0)


class Squash(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        y = x.tanh()
        ctx.save_for_backward(y)  # @saved
        return y

    @staticmethod
    def backward(ctx, grad):
        (y,) = ctx.saved_tensors  # @raised
        return grad * (1 - y * y)


actor = nn.Linear(4, 2)
action = Squash.apply(actor(torch.randn(5, 4)))  # @saved
action *= 2.0  # @write
action.square().mean().backward()  # @raised
