"""Follows the reducer of each DistributedDataParallel model, whose state is in C++. It never starts a collective."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from autograd_probe import events
from autograd_probe.capture.internals.modules import own_buffers
from autograd_probe.capture.internals.tensors import safe_version_of, versions_of
from autograd_probe.capture.naming.names import Names
from autograd_probe.capture.naming.trees import family, parameters_of
from autograd_probe.capture.state.arguments import tensors_within
from autograd_probe.capture.state.op import Op
from autograd_probe.capture.state.part import Part, guarded
from autograd_probe.capture.state.provenance import next_serial
from autograd_probe.capture.tracking.writes import Writes, write_past
from autograd_probe.source.lines import Stack

Caller = tuple[Stack, events.Operation | None]  # a backward, and the checkpoint if it is that one's
Obstacle = tuple[str, Stack | None]  # why DDP won't average a backward, as in events.DdpBackward


@dataclass(eq=False)
class Reducer:
    """A forward that synchronises arms the reducer, and it averages once every gradient has arrived."""

    model: events.Module
    awaited: int = 0  # how many parameters' gradients it waits for
    is_armed: bool = False
    is_in_forward: bool = False
    why_unarmed: Obstacle = ("", None)
    verdict: events.DdpBackward | None = None  # on the latest backward

    # The latest forward
    forward: Stack | None = None
    serial: int = 0
    end_serial: int = 0
    buffer_versions: list[int] = field(default_factory=list)  # before it
    outputs: list[tuple[str, events.Operation | None, int]] = field(default_factory=list)  # subscripts, maker, leaves

    # The backwards since then
    backwards: dict[events.Parameter, list[Caller]] = field(default_factory=dict)  # the first two and the latest
    latest_backward: Stack | None = None

    def settle(self) -> None:
        """Between backwards, disarm it if it has had all its gradients."""
        if self.is_armed and self.backwards and len(self.backwards) >= self.awaited:
            self.is_armed = False
            self.why_unarmed = "repeated", self.latest_backward


class DdpReducers(Part):
    names: Names
    writes: Writes

    def setup(self) -> None:
        self.reducers: dict[events.Module, Reducer] = {}

    @property
    def any_model(self) -> bool:
        return bool(self.names.ddp_models)

    def of_model(self, model: events.Module) -> Reducer:
        return self.reducers.setdefault(model, Reducer(model))

    def of_parameter(self, parameter: events.Parameter) -> Reducer | None:
        for module in parameter.lineage():
            if module in self.names.ddp_models:
                return self.of_model(module)
        return None

    @guarded
    def enter(self, module: nn.Module, record: events.Module) -> None:
        reducer = self.of_model(record)
        reducer.settle()
        reducer.is_in_forward = True
        reducer.buffer_versions = versions_of(_buffers(module))
        reducer.serial = next_serial()

    @guarded
    def after_forward(self, module: Any, record: events.Module, stack: Stack, result: object, has_failed: bool) -> None:
        reducer = self.of_model(record)
        reducer.is_in_forward = False
        reducer.end_serial = next_serial()
        if has_failed:
            return
        self._log_broadcast(reducer, module, stack)
        if not torch.is_grad_enabled():
            return
        if not module.require_backward_grad_sync:
            reducer.why_unarmed = "no-sync", stack
        elif module.find_unused_parameters or module.static_graph:
            reducer.is_armed = True
            reducer.awaited = 1
        else:
            reducer.is_armed = True
            reducer.awaited = reducer.awaited or len(trainable_parameters(module))
        reducer.backwards = {}
        reducer.latest_backward = None
        reducer.forward = stack
        made = [(path, self.tensors.provenance(tensor)) for path, tensor in tensors_within(result)]
        reducer.outputs = [(path, op.described(), op.leaf_mask) for path, op in made if isinstance(op, Op)]

    def _log_broadcast(self, reducer: Reducer, module: nn.Module, stack: Stack) -> None:
        """DDP overwrites the buffers in C++ before the forward, which moves their version on some releases of torch."""
        for buffer, before in zip(_buffers(module), reducer.buffer_versions, strict=False):
            if safe_version_of(buffer) == before:
                continue
            storage = self.tensors.storage(buffer)
            if storage is None or write_past(storage, before, reducer.serial) is not None:
                continue
            later = [write.before for write in storage.writes or () if write.serial > reducer.serial]
            after = min(later, default=safe_version_of(buffer))
            self.writes.log(storage, self.writes.new(stack, "broadcast", reducer.serial, before, after))

    def by_synchrony(self, parameters: list[events.Parameter]) -> list[tuple[bool | None, list[events.Parameter]]]:
        """Group parameters by whether DDP averages the latest backward's gradient for them; None is without DDP."""
        if not self.reducers:
            return [(None, parameters)]
        groups: dict[bool | None, list[events.Parameter]] = {}
        for parameter in parameters:
            reducer = self.of_parameter(parameter)
            is_synced = None
            if reducer is not None and reducer.verdict is not None:
                is_synced = not reducer.verdict.obstacle
            groups.setdefault(is_synced, []).append(parameter)
        return list(groups.items())

    def note_step(self) -> None:
        for reducer in self.reducers.values():
            reducer.settle()
            if reducer.backwards:  # the next forward may go unseen, and must not inherit this one's fault
                reducer.why_unarmed = "", None


def trainable_parameters(module: nn.Module) -> list[Tensor]:
    return list({id(tensor): tensor for _, tensor in parameters_of(module) if tensor.requires_grad}.values())


def _buffers(module: nn.Module) -> list[Tensor]:
    return [buffer for member in family(module) for _, buffer in own_buffers(member)]
