"""In a sampled iteration, notes the values that may become terms of a loss. By the backward, the tensors are gone."""

from __future__ import annotations

import collections
import weakref

from torch import Tensor

from autograd_probe.capture.internals.nodes import Node, safe_grad_fn_of
from autograd_probe.capture.internals.tensors import unnoticed
from autograd_probe.capture.state.numbers import all_numbers_of
from autograd_probe.capture.state.part import Part
from autograd_probe.capture.state.readout import Magnitude, Readout
from autograd_probe.capture.state.sampling import Sampling

MOST_VECTORS = 64  # the latest are kept, since a loss comes at the end of its forward
LONGEST_VECTOR = 2**14
_VALUE = "autograd_probe value"  # with the number of a result, this is a key in a node's metadata


class SummandValues(Part):
    readout: Readout
    sampling: Sampling

    def setup(self) -> None:
        self._vectors: collections.deque[Tensor] = collections.deque(maxlen=MOST_VECTORS)

    def note(self, value: Tensor) -> None:
        """Read a single number. Of a vector with a loss for each sample, keep a copy until its weights are known."""
        if not self.sampling.reads_losses or value.numel() > LONGEST_VECTOR:
            return
        node = safe_grad_fn_of(value)
        key = _VALUE, value.output_nr
        if node is None or key in node.metadata:
            return
        if value.numel() == 1:
            node.metadata[key] = self.readout.number(value)
            return
        with unnoticed():
            numbers = all_numbers_of(value)
            if numbers is not None and numbers.shape == value.shape:
                self._vectors.append(numbers.clone())
                node.metadata[key] = weakref.ref(self._vectors[-1])

    def number_in(self, loss: Tensor) -> Magnitude | None:
        """Return a loss's value as the forward made it. It is read now only if it was not noted then."""
        node = safe_grad_fn_of(loss)
        noted = None if node is None else self.value_at(node, loss.output_nr)
        return noted if isinstance(noted, Magnitude) else self.readout.number(loss)

    def value_at(self, node: Node, output_number: int) -> Magnitude | Tensor | None:
        noted = node.metadata.get((_VALUE, output_number))
        value: Magnitude | Tensor | None = noted() if isinstance(noted, weakref.ref) else noted
        return value

    def drop_vectors(self) -> None:
        self._vectors.clear()
