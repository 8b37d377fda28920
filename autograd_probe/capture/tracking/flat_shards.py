"""Says what a step does to the parameters of a FullyShardedDataParallel, whose `.grad` doesn't show that.

With `use_orig_params=True`, a parameter that no loss reaches gets zeros, and one in another rank's shard gets None.
Without it, the optimizer has only the flat parameter, and the pieces fare as that does.
"""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from autograd_probe import events
from autograd_probe.capture.state.part import Part
from autograd_probe.capture.state.provenance import Leaf
from autograd_probe.capture.tracking.gradients import Gradients


class FlatShards(Part):
    gradients: Gradients

    def with_flat_parameters(self, pieces: Sequence[events.Parameter]) -> list[events.Parameter]:
        """Return the parameters that get gradient when these do."""
        flats = (self.tensors.flat_of.get(piece) for piece in pieces)
        return [*pieces, *dict.fromkeys(filter(None, flats))]

    def reconcile(self, tensors: list[Tensor], leaves: list[Leaf]) -> tuple[list[Tensor | None], list[Leaf]]:
        """Return the gradients that count for a step, and the leaves that have no elements on this rank."""
        pairs = list(zip(tensors, leaves, strict=True))
        empty = [leaf for tensor, leaf in pairs if leaf.is_flat_shard and not tensor.numel()]
        present = {leaf.record: tensor.grad for tensor, leaf in pairs if leaf.record and tensor.numel()}
        self.gradients.reconcile(list(present), list(present.values()))
        grads = [None if self._has_only_zeros(leaf) else tensor.grad for tensor, leaf in pairs]
        return grads, empty

    def _has_only_zeros(self, leaf: Leaf) -> bool:
        was_backward_seen = self.gradients.reading.flow is not None
        return leaf.is_flat_shard and was_backward_seen and leaf.record not in self.gradients.holding

    def complete(self, step: events.Step, empty: list[Leaf]) -> None:
        """Add to the step the parameters whose numbers lie elsewhere."""
        holding = self.gradients.holding
        elsewhere = [leaf.record for leaf in empty if leaf.record and leaf.record in holding]
        waiting = [parameter for parameter in step.waiting if parameter not in holding]
        stepped = set(step.parameters)
        for piece, flat in self.tensors.flat_of.items():
            if step.optimizer in flat.owners:
                piece.owners = list(flat.owners)
                if piece not in holding:
                    waiting.append(piece)
                elif flat in stepped:
                    elsewhere.append(piece)
        step.elsewhere = elsewhere
        step.waiting = waiting

    def after_step(self, step: events.Step, empty: list[Leaf]) -> None:
        self.gradients.note_step(step.elsewhere)
        # Whether the gradient in another rank's shard is ever cleared, only that rank can tell.
        self.gradients.clear([leaf.record for leaf in empty if leaf.record], None)
