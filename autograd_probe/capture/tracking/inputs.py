"""Looks at an operation's arguments before it runs. This is the first half of the hot path."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from autograd_probe import events
from autograd_probe.capture.internals.nodes import next_sequence_number
from autograd_probe.capture.internals.tensors import versions_of
from autograd_probe.capture.state.arguments import is_differentiable, tensors_in, tensors_nested
from autograd_probe.capture.state.part import Part
from autograd_probe.capture.state.provenance import Detached, Provenance
from autograd_probe.capture.state.running import RunningOp
from autograd_probe.capture.state.tensors import MOST_ALIASES
from autograd_probe.capture.tracking.cuts import Cuts
from autograd_probe.capture.tracking.gradients import Gradients
from autograd_probe.capture.tracking.repeats import Repeats
from autograd_probe.capture.tracking.writes import Writes
from autograd_probe.events import Standing

_MANY_CUT_ALIASES = events.Limit(f"only a tensor's latest {MOST_ALIASES} aliases keep the line that cut them")


class Inputs(Part):
    writes: Writes
    gradients: Gradients
    cuts: Cuts
    repeats: Repeats

    def note(self, call: RunningOp, kwargs: dict[str, Any] | None = None) -> RunningOp:
        """Fill in the call's inputs, their versions and their provenance."""
        kind = call.kind
        arguments = call.args
        may_write = not kind.only_reads
        if kwargs:
            arguments = (*arguments, *kwargs.values())
            may_write = may_write or kwargs.get("inplace") or "out" in kwargs
        inputs = call.inputs = tensors_nested(arguments) if kind.is_factory else tensors_in(arguments)
        call.versions = versions_of(inputs) if may_write else None
        sources = call.sources = []
        for tensor in inputs:
            source = self.tensors.provenance(tensor)
            if source is not None and source.has_history:
                sources.append(source)
            else:
                source = self._without_history(call, tensor, source)
                if source is not None:
                    sources.append(source)
            if kind.reads_only_first:
                break
        call.first_node = next_sequence_number()
        return call

    def _without_history(self, call: RunningOp, tensor: Tensor, known: Provenance | None) -> Provenance | None:
        """Such a tensor may be a `.grad`, a `.data` alias that is about to be written to, or made from a number."""
        storage = self.tensors.known_storage(tensor)
        if storage is not None:
            if storage.lost_cut and known is storage.provenance:
                self.context.emit(_MANY_CUT_ALIASES)
            if storage.gradients:
                known = self.gradients.provenance_of(tensor, storage) or known
            if storage.aliases and tensor is call.inputs[0]:
                self.writes.prepare(call, tensor, storage)
        if known is None:
            known = self.cuts.through_python(call.stack)
            if known is not None and not is_differentiable(tensor):  # such as indices from `torch.from_numpy`
                return known.demoted(Standing.MOOT)
        if known is not None and known.cuts and isinstance(known, Detached):
            return _as_argument(call, tensor, known)
        return known


def _as_argument(call: RunningOp, tensor: Tensor, value: Detached) -> Detached:
    """The place that a cut value has in a call may show that its cut is meant, or is none at all."""
    kind = call.kind
    is_target = kind.takes_target and tensor is not call.inputs[0]
    is_discrete = not is_differentiable(tensor)
    if is_discrete and (is_target or (kind.takes_indices and _is_index(call, tensor))):
        return value.demoted(Standing.MOOT)
    if is_target:
        return value.demoted(Standing.TARGET)
    return value


def _is_index(call: RunningOp, integers: Tensor) -> bool:
    """The first tensor is what an indexing function picks from, except in `where`, whose first is the condition."""
    return integers is not call.inputs[0] or call.kind.stem == "where"
