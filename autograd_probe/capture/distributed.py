"""DistributedDataParallel: which forwards synchronise, and what its two errors mean. It never starts a collective."""

from __future__ import annotations

import ast
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from autograd_probe import events
from autograd_probe.capture import internals
from autograd_probe.capture.guard import Part, guarded
from autograd_probe.capture.names import family, parameters_of
from autograd_probe.capture.records import Op, next_serial
from autograd_probe.capture.tensors import tensors_within
from autograd_probe.capture.writes import spoiler
from autograd_probe.source.lines import Stack
from autograd_probe.source.syntax import expression_at

if TYPE_CHECKING:
    from autograd_probe.capture.backward import Run

Caller = tuple[Stack, events.Operation | None]  # a backward, and the checkpoint if it is that one's


@dataclass(eq=False)
class Model:
    record: events.Module
    synchronises: bool = False  # its latest forward did
    used: bool = False  # ...and a backward has followed
    outputs: list[tuple[str, events.Operation | None, int]] = field(default_factory=list)  # with what fed each
    backwards: dict[events.Parameter, list[Caller]] = field(default_factory=dict)  # since that forward
    latest: Stack | None = None
    buffers: list[int] = field(default_factory=list)
    serial: int = 0


class Distributed(Part):
    def setup(self) -> None:
        self.models: dict[events.Module, Model] = {}
        self.by_hand = False  # the program reduces gradients itself

    def introduce(self, record: events.Module) -> Model:
        return self.models.setdefault(record, Model(record))

    def _model_of(self, parameter: events.Parameter) -> Model | None:
        module = parameter.module
        while module is not None and module not in self.models:
            module = module.parent
        return module and self.models[module]

    @guarded
    def enter(self, module: nn.Module, record: events.Module) -> None:
        model = self.introduce(record)
        model.buffers, model.serial = list(map(internals.safe_version_of, _buffers(module))), next_serial()

    def leave(
        self, module: Any, record: events.Module, stack: Stack, result: object, error: BaseException | None
    ) -> None:
        model = self.models[record]
        if error is not None:
            if "Expected to have finished reduction" in str(error):
                self.recorder.explain(error, self._unused(model, module, stack))
            return
        self._log_broadcast(model, module, stack)
        if torch.is_grad_enabled():
            model.synchronises, model.used = bool(module.require_backward_grad_sync), False
            model.backwards, model.latest = {}, None
            traces = [(path, self.tensors.trace(tensor)) for path, tensor in tensors_within(result)]
            model.outputs = [(_name(stack, path), op.described(), op.fed) for path, op in traces if isinstance(op, Op)]

    def _log_broadcast(self, model: Model, module: nn.Module, stack: Stack) -> None:
        """It happens in C++, before the forward, and moves the version on some releases of torch."""
        for buffer, before in zip(_buffers(module), model.buffers, strict=False):
            stored = self.tensors.stored(buffer) if internals.safe_version_of(buffer) != before else None
            if stored is not None and spoiler(stored, before, model.serial) is None:
                later = [write.before for write in stored.writes or () if write.serial > model.serial]
                after = min(later, default=internals.safe_version_of(buffer))
                self.recorder.writes.log(
                    stored, self.recorder.writes.new(stack, "broadcast", model.serial, before, after)
                )

    def note_backward(self, run: Run) -> None:
        if not self.models or not run.accumulates or not run.plan:
            return
        outer = run.outer and run.outer.graph
        node = outer.index.get(internals.running_node()) if outer else None
        op = outer.ops[node] if outer and node is not None else None
        for leaf, shares in zip(run.leaves, run.plan.groups, strict=True):
            if shares and leaf.record and (model := self._model_of(leaf.record)):
                callers = model.backwards.setdefault(leaf.record, [])
                callers[2:] = [(run.stack, op and op.described())]
                model.used, model.latest = True, run.stack

    def by_synchrony(self, records: list[events.Parameter]) -> list[tuple[bool | None, list[events.Parameter]]]:
        if not self.models or self.by_hand:
            return [(None, records)]
        groups: dict[bool | None, list[events.Parameter]] = {}
        for record in records:
            model = self._model_of(record)
            groups.setdefault(model and model.synchronises, []).append(record)
        return list(groups.items())

    def note_step(self) -> None:
        for model in self.models.values():
            model.synchronises &= not model.used

    def _unused(self, model: Model, module: nn.Module, stack: Stack) -> events.DdpUnused:
        leaves = [self.tensors.leaf(tensor) for _, tensor in parameters_of(module) if tensor.requires_grad]
        missing = (
            [leaf for leaf in leaves if leaf.record and leaf.record not in model.backwards] if model.outputs else []
        )
        mask = sum(leaf.fed for leaf in dict.fromkeys(missing))
        outputs = [(name, operation) for name, operation, fed in model.outputs if fed & mask]
        return events.DdpUnused(stack, model.record, self.recorder.names.parameters_in(mask), outputs, model.latest)

    def marked_twice(self, stack: Stack) -> events.DdpMarkedTwice | None:
        for model in self.models.values():
            if twice := {record: callers for record, callers in model.backwards.items() if len(callers) > 1}:
                return events.DdpMarkedTwice(stack, model.record, list(twice), next(iter(twice.values()))[:2])
        return None


def _buffers(module: nn.Module) -> list[Tensor]:
    return [buffer for member in family(module) for _, buffer in internals.own_buffers(member)]


def _name(call: Stack, path: str) -> str:
    """What the caller calls that part of the result."""
    at = expression_at(call.levels[-1]) if call.levels else None
    match at and at[0].parents.get(at[1]):
        case ast.Assign(targets=[ast.Tuple(elts=elements)]) if path[1:-1].isdigit() and int(path[1:-1]) < len(elements):
            return ast.unparse(elements[int(path[1:-1])])
        case ast.Assign(targets=[ast.Name(id=name)]):
            return name + path
    return f"output{path}"
