"""The optimizer steps on a vector, which torch's utilities turn back into the weights.

expect: clean
cell: label_loss, model.labels.* = applied
"""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters

torch.manual_seed(0)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 8), nn.Tanh())
        self.labels, self.depth = nn.Linear(8, 3), nn.Linear(8, 1)

    def forward(self, x):
        hidden = self.body(x)
        return self.labels(hidden), self.depth(hidden)


model = Net()
vector = parameters_to_vector(model.parameters()).detach().requires_grad_()
optimizer = torch.optim.Adam([vector], lr=0.01)
for step in range(4):
    logits, depth = model(torch.randn(8, 6).to(model.labels.weight.dtype))
    label_loss = F.cross_entropy(logits.float(), torch.randint(3, (8,)))
    depth_loss = F.mse_loss(depth.float(), torch.randn(8, 1))
    model.zero_grad()
    (label_loss + depth_loss).backward()
    vector.grad = parameters_to_vector(p.grad for p in model.parameters())
    optimizer.step()
    vector_to_parameters(vector.detach().clone(), model.parameters())
