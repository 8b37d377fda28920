"""Looks at this rank's own gradients as they arrive, where something takes them away before the backward ends.

DDP averages them in place, FSDP and ZeRO scatter them, and a hook may apply and clear them. After that, nobody can
tell which rank or operation made a NaN.
"""

from __future__ import annotations

import functools
import weakref
from dataclasses import dataclass, field

from torch import Tensor

from autograd_probe import events
from autograd_probe.capture.internals.compilers import hide_from_compiler
from autograd_probe.capture.internals.distributed import has_other_ranks
from autograd_probe.capture.internals.tensors import no_torch_function
from autograd_probe.capture.naming.names import Names
from autograd_probe.capture.state.part import Part
from autograd_probe.capture.state.plan import Plan
from autograd_probe.capture.state.readout import Finite, Readout
from autograd_probe.capture.state.running import RunningBackward

Leaves = dict[int, tuple[events.Parameter, Finite]]  # by the number of the accumulator


@dataclass(eq=False)
class _Watch:
    awaited: int
    leaves: Leaves = field(default_factory=dict)


class OwnGradients(Part):
    names: Names
    readout: Readout

    def setup(self) -> None:
        self._is_sharded: weakref.WeakKeyDictionary[Plan, bool] = weakref.WeakKeyDictionary()

    def is_sharded(self, backward: RunningBackward) -> bool:
        is_sharded = self._is_sharded.get(backward.plan)
        if is_sharded is None:
            is_sharded = self._is_sharded[backward.plan] = any(leaf.is_unsharded for leaf in backward.leaves)
        return is_sharded

    def watch(self, backward: RunningBackward) -> Leaves | None:
        """Return the answers, which the backward will fill in, or None if `.grad` will still show them afterwards."""
        if not backward.arguments.accumulate_grad:
            return None
        is_averaged = bool(self.names.ddp_models) and has_other_ranks()
        may_be_moved = backward.event.watched and (has_other_ranks() or _has_unowned_weights(backward))
        if not (is_averaged or may_be_moved or self.is_sharded(backward)):
            return None
        graph = backward.graph
        entries = zip(graph.accumulators, graph.variables, backward.leaves, backward.plan.groups, strict=True)
        wanted = [(at, variable, leaf.record) for at, variable, leaf, shares in entries if shares and leaf.record]
        watch = _Watch(len(wanted))
        views = {}
        if any(variable.is_meta for variable in graph.variables):  # no backward runs a stand-in, but the view above it
            views = {children[0]: number for number, children in enumerate(graph.children) if len(children) == 1}
        for number, variable, parameter in wanted:
            hook = functools.partial(self._hook, watch, number, parameter)
            if variable.is_meta and number in views:
                backward.node_hooks.append(graph.nodes[views[number]].register_hook(hook))
            else:
                backward.node_hooks.append(graph.nodes[number].register_prehook(hook))
        return watch.leaves

    def _hook(
        self, watch: _Watch, number: int, parameter: events.Parameter, grads: tuple[Tensor | None, ...], *_: object
    ) -> None:
        try:
            with no_torch_function():
                watch.leaves[number] = parameter, self.readout.finite(grads)
                if len(watch.leaves) == watch.awaited:  # a device has to read them before DDP writes the averages back
                    self.readout.launch()
        except Exception as error:
            self.context.fault(error)


def _has_unowned_weights(backward: RunningBackward) -> bool:
    """A hook may apply such a gradient by hand and clear it, or carry it off to the bucket of a master copy."""
    records = (leaf.record for leaf in backward.leaves)
    return any(record and not record.owners and not record.is_input for record in records)


hide_from_compiler(OwnGradients._hook.__code__, callees_too=True)
