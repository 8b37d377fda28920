"""Names the pieces of a FullyShardedDataParallel's flat parameter after the parameters that they were."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn

from autograd_probe import events
from autograd_probe.capture.internals.distributed import originals_of, pieces_of
from autograd_probe.capture.internals.tensors import unnoticed
from autograd_probe.capture.naming.parameter_records import ParameterRecords
from autograd_probe.capture.state.flat_parameters import FlatParameter, StandIn
from autograd_probe.capture.state.graph import node_of
from autograd_probe.capture.state.part import Part
from autograd_probe.capture.state.provenance import Leaf


class FlatPieces(Part):
    records: ParameterRecords

    def name(self, flat: Tensor, record_of: Callable[[nn.Module], events.Module | None]) -> None:
        """Make a stand-in for each piece. It shares the record of the original parameter, if that still exists."""
        known = self.tensors.flats.get(id(flat))
        if known is not None and known.leaf is self.tensors.leaf(flat):
            return
        originals = originals_of(flat)
        for original in originals:
            self._shard(original)
        whole = self._shard(flat)
        stand_ins: list[StandIn | None] = []
        position = 0
        for piece in pieces_of(flat):
            if piece is None:
                stand_ins.append(None)
                continue
            with unnoticed(), torch.inference_mode(False):
                tensor = torch.empty(piece.shape, device="meta", requires_grad=True)
                node = node_of(tensor)
            leaf = self.tensors.new_leaf(tensor)
            leaf.is_parameter = leaf.is_unsharded = leaf.module_was_asked = True
            leaf.nearest_parameter = leaf
            module = record_of(piece.module)
            if module is not None:
                record = self.records.bind(leaf, tensor, f"{module.name}.{piece.key}", module)
                if not originals and whole.record is not None:
                    self.tensors.flat_of[record] = whole.record
            stand_ins.append(StandIn(leaf, node, position))
            position += 1
        self.tensors.flats[id(flat)] = FlatParameter(whole, stand_ins)
        self.context.has_passing_functions = True

    def _shard(self, tensor: Tensor) -> Leaf:
        """FSDP gives these tensors another storage in every step, so their leaves are not tied to one."""
        leaf = self.tensors.leaf(tensor)
        if leaf.storage is not None:
            leaf.storage.leaves = tuple(other for other in leaf.storage.leaves if other is not leaf)
        leaf.storage = None
        leaf.is_flat_shard = True
        return leaf
