"""The training steps that the benchmarks time. Each maker returns a function that runs one whole step."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


def trainer(model, compute_loss):
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)

    def step():
        optimizer.zero_grad()
        loss = compute_loss()
        loss.backward()
        optimizer.step()

    return step


def tiny_operations():
    model = nn.Sequential(*(layer for _ in range(20) for layer in (nn.Linear(32, 32), nn.ReLU())))
    x, y = torch.randn(8, 32), torch.randn(8, 32)
    return trainer(model, lambda: F.mse_loss(model(x), y))


def transformer(checkpointed=False, terms=1, batch=8):
    model = nn.ModuleList(nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True) for _ in range(4))
    x, targets = torch.randn(batch, 64, 256), torch.randn(terms, batch, 64, 256)

    def compute_loss():
        hidden = x
        for layer in model:
            hidden = checkpoint(layer, hidden, use_reentrant=False) if checkpointed else layer(hidden)
        parts = {f"part_{index}": F.mse_loss(hidden, target) for index, target in enumerate(targets)}
        return sum(parts.values())

    return trainer(model, compute_loss)


class Tagger(nn.Module):
    """A transformer that sums its own two losses."""

    def __init__(self, width):
        super().__init__()
        self.embedding = nn.Embedding(1000, width)
        layers = [nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True) for _ in range(4)]
        self.layers = nn.ModuleList(layers)
        self.words, self.topics = nn.Linear(width, 1000), nn.Linear(width, 10)

    def forward(self, tokens, topics):
        hidden = self.embedding(tokens)
        for layer in self.layers:
            hidden = layer(hidden)
        word_loss = F.cross_entropy(self.words(hidden).flatten(0, 1), tokens.flatten())
        topic_loss = F.cross_entropy(self.topics(hidden.mean(1)), topics)
        return word_loss + 0.1 * topic_loss


def compiled(by_layer=False, width=256, length=64):
    """By default it has the size of `transformer`."""
    model = Tagger(width)
    tokens, topics = torch.randint(1000, (8, length)), torch.randint(10, (8,))
    if by_layer:
        model.layers = nn.ModuleList(map(torch.compile, model.layers))
    else:
        model = torch.compile(model)
    return trainer(model, lambda: model(tokens, topics))


class Residual(nn.Module):
    def __init__(self, before, after, stride):
        super().__init__()
        self.first = nn.Sequential(*_convolution(before, after, 3, stride), nn.ReLU(inplace=True))
        self.second = nn.Sequential(*_convolution(after, after, 3, 1))
        self.shortcut = nn.Sequential(*_convolution(before, after, 1, stride)) if stride > 1 else nn.Identity()

    def forward(self, x):
        out = self.second(self.first(x))
        out += self.shortcut(x)
        return F.relu(out, inplace=True)


def _convolution(before, after, size, stride):
    return nn.Conv2d(before, after, size, stride, size // 2, bias=False), nn.BatchNorm2d(after)


def resnet18():
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    blocks = [Residual(a, b, b // a) for a, b in zip(widths, widths[1:], strict=False)]
    stem = [*_convolution(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    model = nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000))
    images, labels = torch.randn(8, 3, 64, 64), torch.randint(1000, (8,))
    return trainer(model, lambda: F.cross_entropy(model(images), labels))


def unrolled_gru():
    model = nn.ModuleDict({"cell": nn.GRUCell(16, 32), "predict": nn.Linear(32, 16), "classify": nn.Linear(32, 4)})
    series, labels = torch.randn(500, 8, 16), torch.randint(4, (8,))

    def compute_loss():
        state, states = torch.zeros(8, 32), []
        for x in series:
            state = model["cell"](x, state)
            states.append(state)
        history = torch.stack(states)
        forecast_loss = F.mse_loss(model["predict"](history[:-1]), series[1:])
        class_loss = F.cross_entropy(model["classify"](state), labels)
        smoothness = (history[1:] - history[:-1]).square().mean()
        return forecast_loss + class_loss + 0.1 * smoothness

    return trainer(model, compute_loss)


def deep_graph(nodes):
    model = nn.Linear(4, 4)

    def compute_loss():
        x = model(torch.ones(4))
        for _ in range(nodes):
            x = x.sin()
        return x.sum()

    return trainer(model, compute_loss)


def many_parameters(tensors):
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(tensors // 2)))
    return trainer(model, lambda: model(torch.ones(2)).sum())


def many_terms(terms):
    trunk, heads = nn.Linear(4, 4), nn.ModuleList(nn.Linear(4, 1) for _ in range(terms))

    def compute_loss():
        features = trunk(torch.ones(4))
        parts = {f"task_{index}": head(features).square().sum() for index, head in enumerate(heads)}
        return sum(parts.values())

    return trainer(nn.ModuleList([trunk, heads]), compute_loss)


def _agent():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
    return model, torch.optim.SGD(model.parameters(), lr=0.1)


def _train(model, optimizer):
    optimizer.zero_grad()
    model(torch.ones(4)).sum().backward()
    optimizer.step()


def many_models(count):
    agents = {f"agent_{index}": _agent() for index in range(count)}

    def step():
        for model, optimizer in agents.values():
            _train(model, optimizer)

    return step


def models_built_in_a_loop(count):
    def step():
        population = []
        for _ in range(count):
            population.append(_agent())
            _train(*population[-1])

    return step
