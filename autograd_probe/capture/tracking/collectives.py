"""Follows values through the collectives of `torch.distributed`, which record no history."""

from __future__ import annotations

import copy

from torch import Tensor

from autograd_probe.capture.internals import functions
from autograd_probe.capture.internals.distributed import object_being_gathered
from autograd_probe.capture.state.arguments import tensors_in
from autograd_probe.capture.state.part import Part
from autograd_probe.capture.state.provenance import CutPoint, reachable_from
from autograd_probe.capture.state.running import RunningOp
from autograd_probe.capture.tracking.derivations import Derivations
from autograd_probe.capture.tracking.gradients import Gradients


class Collectives(Part):
    derivations: Derivations
    gradients: Gradients

    def note(self, call: RunningOp) -> None:
        """A collective fills plain tensors. Their versions don't show that, since it may not have run yet."""
        filled = [tensor for tensor in _filled_by(call) if not tensor.requires_grad]
        for tensor in filled:  # a buffer that is used again has nothing to do with what comes now
            self._drop_old_value(call, tensor)
        if not call.sources:
            return
        made = self.derivations.derived(call, filled, "collective")
        if made.gradients:
            self.gradients.note_sent(made.gradients)
        for tensor in filled:
            self.derivations.overwrite(tensor, copy.copy(made), call)

    def note_unpickled(self, tensor: Tensor, call: RunningOp) -> None:
        """What `all_gather_object` gives back requires grad as its original did, but is a new leaf."""
        sent = object_being_gathered(call.frame)
        sources = self.tensors.provenances(tensors_in(list(sent.values()) if isinstance(sent, dict) else [sent]))
        behind = reachable_from(sources)
        if behind and tensor.requires_grad:
            cut = CutPoint("collective", call.stack, "all_gather_object", behind, sources[0].nearest_parameter)
            self.tensors.leaf(tensor).cuts = (cut,)

    def _drop_old_value(self, call: RunningOp, tensor: Tensor) -> None:
        old = self.tensors.detached(tensor)
        if old is not None and old in call.sources:
            call.sources.remove(old)


def _filled_by(collective: RunningOp) -> list[Tensor]:
    name = collective.kind.torch_name
    if name not in functions.FILLING_COLLECTIVES:
        return []
    if name == "gather":
        return collective.inputs[1:]
    return tensors_in(collective.args[:1])
