"""Looks for weights that belong to a model by all appearances, but that its `parameters()` can't list."""

from __future__ import annotations

import weakref

from torch import Tensor

from autograd_probe import events
from autograd_probe.capture.checks.check import Check
from autograd_probe.capture.naming.names import Names
from autograd_probe.capture.naming.parameter_records import ParameterRecords
from autograd_probe.capture.state.provenance import Leaf
from autograd_probe.capture.state.running import RunningBackward, Update


class StrayWeights(Check):
    names: Names
    records: ParameterRecords

    def setup(self) -> None:
        self._known_flows: weakref.WeakSet[events.Flow] = weakref.WeakSet()
        self._latest_flow: events.Flow | None = None  # spares a steady loop the weak set
        self._judged: set[events.Parameter] = set()
        self._strays: dict[events.Parameter, events.Stray] = {}  # until the next step

    def after_backward(self, backward: RunningBackward) -> None:
        flow = backward.plan.flow
        if flow is self._latest_flow:
            return
        self._latest_flow = flow
        if flow in self._known_flows:
            return
        self._known_flows.add(flow)
        if not backward.event.accumulates:
            self._exempt_inputs_of(backward)
            return
        homeless = {}
        for leaf, tensor in zip(backward.leaves, backward.graph.variables, strict=True):
            record = leaf.record
            if record is None or record.owners or record in self._judged:
                continue
            self._judged.add(record)
            if record.module is None:
                homeless[leaf.leaf_mask] = leaf, tensor
            else:
                self._note_if_built_in_forward(leaf, record, record.module)
        if homeless:
            self._search_attributes(homeless)

    def _exempt_inputs_of(self, backward: RunningBackward) -> None:
        """What the program takes a derivative by, as by the coordinates of a PINN, has its reason to require grad."""
        for leaf in backward.leaves:
            if leaf.record and leaf.record.is_input:
                self._judged.add(leaf.record)
                self._strays.pop(leaf.record, None)

    def _note_if_built_in_forward(self, leaf: Leaf, record: events.Parameter, layer: events.Module) -> None:
        builder = leaf.built_in
        if builder is not None and builder.root is not layer.root and not leaf.is_loaded and leaf.attached:
            stack = leaf.attached.stack
            while stack.caller is not None and stack.line is not stack.shown:  # all of a layer's weights share that
                stack = stack.caller
            self._strays[record] = events.Stray(record, "rebuilt", builder, stack)

    def _search_attributes(self, homeless: dict[int, tuple[Leaf, Tensor]]) -> None:
        """Find the modules that keep one of these leaves, given by their masks, or a value made of it alone."""
        for module, holder in self.names.live_modules():
            for key, value in list(vars(module).items()):
                source = self.tensors.provenance(value) if type(value) is Tensor and value.requires_grad else None
                if source is None or source.leaf_mask not in homeless:
                    continue
                leaf, tensor = homeless[source.leaf_mask]
                assert leaf.record is not None
                if value is tensor and _is_from_construction(leaf):
                    self._strays[leaf.record] = events.Stray(leaf.record, "plain", holder, leaf.created)
                elif value is not tensor and leaf.is_parameter and leaf.record.anonymous:
                    record = self.records.bind(leaf, tensor, f"{holder.name}.{key}", None)
                    self._strays[record] = events.Stray(record, "derived", holder, source.stack or leaf.created)

    def before_step(self, update: Update) -> None:
        while self._strays:
            self.context.emit(self._strays.popitem()[1])


def _is_from_construction(leaf: Leaf) -> bool:
    """A module may also keep its latest input, or a state that is made anew for each batch."""
    return leaf.created is None or any(line.function == "__init__" for line in leaf.created)
