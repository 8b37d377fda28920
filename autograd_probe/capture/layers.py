"""Torch's own layers that are just one operation. Recording the call as that costs much less than the mode does."""

from __future__ import annotations

from torch import nn

from autograd_probe.capture.functions import Kind

_NAMES = {
    nn.Linear: "linear",
    nn.Conv1d: "conv1d",
    nn.Conv2d: "conv2d",
    nn.LayerNorm: "layer_norm",
    nn.BatchNorm1d: "batch_norm",
    nn.BatchNorm2d: "batch_norm",
    nn.ReLU: "relu",
    nn.GELU: "gelu",
    nn.SiLU: "silu",
    nn.Tanh: "tanh",
    nn.Sigmoid: "sigmoid",
    nn.Dropout: "dropout",
}
_KINDS: dict[type, Kind] = {layer: Kind(name) for layer, name in _NAMES.items()}


def kind_of_layer(module: nn.Module) -> Kind | None:
    """None for a subclass, or a class whose forward someone has replaced."""
    kind = _KINDS.get(type(module))
    code = getattr(type(module).forward, "__code__", None)
    return kind if code is not None and "/torch/nn/modules/" in code.co_filename.replace("\\", "/") else None
