"""Lets each piece of a FullyShardedDataParallel's flat parameter be a leaf of its own.

In torch's graph, a whole unit has one leaf, which is split into views. The probe gives each view a *stand-in*: a tensor
without memory. Provenance starts at the stand-in, and `Graph` goes to its node in place of the `split`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from autograd_probe.capture.internals.distributed import originals_of, split_behind
from autograd_probe.capture.internals.nodes import Node
from autograd_probe.capture.state.graph import STAND_INS
from autograd_probe.capture.state.provenance import Leaf, Provenance


class StandIn(NamedTuple):
    leaf: Leaf
    node: Node  # its AccumulateGrad, which no backward ever runs
    position: int  # among the pieces, without the padding


@dataclass(eq=False)
class FlatParameter:
    leaf: Leaf
    stand_ins: list[StandIn | None]  # for each result of the `split`; None is padding

    def provenance_of(self, view: Tensor, flat: Tensor) -> Provenance:
        """Return the provenance of one of its views, and show graphs the way from there to the stand-in."""
        found = split_behind(view)
        if found is None:  # a view that the program has taken itself
            return self.leaf
        split, result = found
        nodes = split.metadata.get(STAND_INS)
        if nodes is None:
            nodes = split.metadata[STAND_INS] = [_node_if_trained(each, flat) for each in self.stand_ins]
        stand_in = self.stand_ins[result]
        if stand_in is None:
            return self.leaf
        if nodes[result] is None:
            return stand_in.leaf.while_frozen
        return stand_in.leaf


def _node_if_trained(stand_in: StandIn | None, flat: Tensor) -> Node:
    """The view of a frozen parameter requires grad too, if any other in its unit does."""
    if stand_in is None:
        return None
    originals = originals_of(flat)
    if originals and not originals[stand_in.position].requires_grad:
        return None
    return stand_in.node
