"""Draws docs/flow.svg, the README's picture, from two real steps of a small adversarial autoencoder."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from autograd_probe import probe

PICTURE = Path(__file__).resolve().parents[1] / "docs" / "flow.svg"

torch.manual_seed(0)
perceptual = nn.Linear(12, 8).requires_grad_(False)
encoder, classifier, decoder = nn.Linear(12, 4), nn.Linear(4, 2), nn.Linear(4, 12)
opt_encoder, opt_decoder = torch.optim.Adam(encoder.parameters()), torch.optim.Adam(decoder.parameters())
opt_classifier = torch.optim.SGD(classifier.parameters(), lr=0.1)
images, labels = torch.randn(16, 12), torch.randint(2, (16,))

with probe(save=PICTURE):
    for _ in range(2):
        code = encoder(images)
        label_loss = F.cross_entropy(classifier(code.detach()), labels)
        confusion_loss = -classifier(code).log_softmax(1).mean()
        rebuild_loss = F.mse_loss(perceptual(decoder(code)), perceptual(images))
        total = label_loss + confusion_loss + rebuild_loss
        total.backward()
        for optimizer in (opt_encoder, opt_classifier, opt_decoder):
            optimizer.step()
            optimizer.zero_grad()
