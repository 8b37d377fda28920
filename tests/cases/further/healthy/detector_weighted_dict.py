"""A dict holds the losses and a metric; only the keys that have a weight are summed.

expect: clean
reaches: loss_class -> model.trunk.*, model.classes.*
reaches: loss_box -> model.trunk.*, model.boxes.*
applied: optimizer <- loss_class, loss_box
"""

import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.classes, self.boxes = nn.Linear(4, 6), nn.Linear(6, 3), nn.Linear(6, 4)

    def forward(self, images, labels, boxes):
        hidden = self.trunk(images).relu()
        logits = self.classes(hidden)
        losses = {"loss_class": F.cross_entropy(logits, labels)}
        losses["class_error"] = (logits.argmax(1) != labels).float().mean()
        losses.update(loss_box=F.l1_loss(self.boxes(hidden), boxes, reduction="sum") / len(boxes))
        return losses


model = Detector()
optimizer = torch.optim.AdamW(model.parameters())
weights = {"loss_class": 1.0, "loss_box": 5.0}

for step in range(4):
    loss_dict = model(torch.randn(5, 4), torch.randint(3, (5,)), torch.rand(5, 4))
    losses = sum(loss_dict[key] * weights[key] for key in loss_dict if key in weights)
    optimizer.zero_grad()
    losses.backward()
    optimizer.step()
    print({key: round(value.item(), 3) for key, value in loss_dict.items()})
