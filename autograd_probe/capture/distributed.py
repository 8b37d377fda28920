"""DistributedDataParallel: which forwards synchronise, and what its two errors mean. It never starts a collective."""

from __future__ import annotations

import ast
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from autograd_probe import events
from autograd_probe.capture import internals
from autograd_probe.capture.forward.writes import spoiler
from autograd_probe.capture.guard import Part, guarded
from autograd_probe.capture.naming.trees import family, parameters_of
from autograd_probe.capture.records import Op, next_serial
from autograd_probe.capture.tensors import tensors_within
from autograd_probe.source.lines import Origin, Stack
from autograd_probe.source.syntax import expression_at

if TYPE_CHECKING:
    from autograd_probe.capture.backward.runs import Run

Caller = tuple[Stack, events.Operation | None]  # a backward, and the checkpoint if it is that one's


@dataclass(eq=False)
class Model:
    """Follows DDP's reducer. A synchronising forward arms it, and it averages once every gradient has arrived."""

    record: events.Module
    awaits: int = 0  # so many parameters' gradients
    is_armed: bool = False
    is_running: bool = False
    unarmed: tuple[str, Stack | None] = ("", None)  # why, as in events.DdpBackward
    verdict: events.DdpBackward | None = None  # on the latest backward
    outputs: list[tuple[str, events.Operation | None, int]] = field(default_factory=list)  # with what fed each
    backwards: dict[events.Parameter, list[Caller]] = field(default_factory=dict)  # since the latest forward
    latest: Stack | None = None  # of those
    buffers: list[int] = field(default_factory=list)
    serial: int = 0

    def settle(self) -> None:
        """Between backwards."""
        if self.is_armed and self.backwards and len(self.backwards) >= self.awaits:
            self.is_armed, self.unarmed = False, ("repeated", self.latest)


class Distributed(Part):
    def setup(self) -> None:
        self.models: dict[events.Module, Model] = {}

    def introduce(self, record: events.Module) -> Model:
        return self.models.setdefault(record, Model(record))

    def _model_of(self, parameter: events.Parameter) -> Model | None:
        return next((self.models[module] for module in parameter.lineage() if module in self.models), None)

    @guarded
    def enter(self, module: nn.Module, record: events.Module) -> None:
        model = self.introduce(record)
        model.settle()
        model.is_running = True
        model.buffers, model.serial = internals.versions_of(_buffers(module)), next_serial()

    def leave(
        self, module: Any, record: events.Module, stack: Stack, result: object, error: BaseException | None
    ) -> None:
        model = self.introduce(record)
        model.is_running = False
        if error is not None:
            if "Expected to have finished reduction" in str(error):
                self.recorder.explain(error, self._unused(model, module, stack))
            return
        self._log_broadcast(model, module, stack)
        if torch.is_grad_enabled():
            if module.require_backward_grad_sync:
                searches = module.find_unused_parameters or module.static_graph
                model.is_armed, model.awaits = True, 1 if searches else model.awaits or len(_trainable(module))
            else:
                model.unarmed = "no-sync", stack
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
        runs = [run]
        while (caller := runs[-1].outer) is not None and caller.mark is not None:
            runs.append(caller)
        assert runs[-1].mark
        serial = runs[-1].mark.event.serial
        checkpoint = _running_operation(run.outer)
        for leaf, shares in zip(run.leaves, run.plan.groups, strict=True):
            if shares and leaf.record and (model := self._model_of(leaf.record)):
                if model.verdict is None or model.verdict.serial != serial:
                    model.settle()
                    model.verdict = events.DdpBackward(model.record, serial, *_obstacle(model, runs))
                    self.recorder.emit(model.verdict)
                model.backwards.setdefault(leaf.record, [])[2:] = [(run.stack, checkpoint)]
                model.latest = runs[-1].stack

    def by_synchrony(self, records: list[events.Parameter]) -> list[tuple[bool | None, list[events.Parameter]]]:
        if not self.models:
            return [(None, records)]
        groups: dict[bool | None, list[events.Parameter]] = {}
        for record in records:
            model = self._model_of(record)
            groups.setdefault(not model.verdict.obstacle if model and model.verdict else None, []).append(record)
        return list(groups.items())

    def note_step(self) -> None:
        for model in self.models.values():
            model.settle()
            if model.backwards:  # the next forward may go unseen, and must not inherit this one's fault
                model.unarmed = "", None

    def _unused(self, model: Model, module: nn.Module, stack: Stack) -> events.DdpUnused:
        leaves = map(self.tensors.leaf, _trainable(module) if model.latest else ())
        missing = [leaf for leaf in leaves if leaf.record and leaf.record not in model.backwards]
        mask = sum(leaf.fed for leaf in dict.fromkeys(missing))
        outputs = [(name, operation) for name, operation, fed in model.outputs if fed & mask]
        return events.DdpUnused(stack, model.record, self.recorder.parameters.in_mask(mask), outputs, model.latest)

    def marked_twice(self, stack: Stack) -> events.DdpMarkedTwice | None:
        for model in self.models.values():
            if twice := {record: callers for record, callers in model.backwards.items() if len(callers) > 1}:
                return events.DdpMarkedTwice(stack, model.record, list(twice), next(iter(twice.values()))[:2])
        return None


def _obstacle(model: Model, runs: list[Run]) -> tuple[str, Stack | None]:
    """Why DDP won't average this backward, given with those that it is nested in."""
    if model.is_armed or model.is_running:  # Lightning arms the reducer itself, for a backward inside the forward
        return "", None
    graphs = [run.graph for run in reversed(runs) if run.graph]
    ops = [(op.stack, op.module) for graph in graphs for op in graph.ops if op and op.stack]
    if any(map(_passes_wrapper, {stack for stack, _ in ops})):
        return model.unarmed
    if inside := next((stack for stack, module in ops if module and model.record in module.lineage()), None):
        return "bypassed", _outermost_module_call(inside)
    is_all_seen = len(ops) == sum(len(graph.nodes) - len(graph.accumulators) for graph in graphs)
    return ("bypassed", None) if is_all_seen and not model.unarmed[0] else model.unarmed


def _passes_wrapper(stack: Stack) -> bool:
    """It does also after `model.forward(x)`, which synchronises although it is no call of a module."""
    files = (line.file.replace("\\", "/") for line in stack if line.origin is Origin.TORCH)
    return any(file.endswith("/nn/parallel/distributed.py") for file in files)


def _outermost_module_call(stack: Stack) -> Stack | None:
    found = None
    while stack.caller is not None:
        if stack.line.function == "forward":
            found = stack.caller
        stack = stack.caller
    return found


def _running_operation(run: Run | None) -> events.Operation | None:
    node = run.running_node() if run else None
    op = run.graph.ops[node] if run and run.graph and node is not None else None
    return op.described() if op else None


def _trainable(module: nn.Module) -> list[Tensor]:
    return list({id(tensor): tensor for _, tensor in parameters_of(module) if tensor.requires_grad}.values())


def _buffers(module: nn.Module) -> list[Tensor]:
    return [buffer for member in family(module) for _, buffer in internals.own_buffers(member)]


def _name(call: Stack, path: str) -> str:
    """What the caller calls that part of the result."""
    at = expression_at(call.innermost)
    match at and at[0].parents.get(at[1]):
        case ast.Assign(targets=[ast.Tuple(elts=elements)]) if path[1:-1].isdigit() and int(path[1:-1]) < len(elements):
            return ast.unparse(elements[int(path[1:-1])])
        case ast.Assign(targets=[ast.Name(id=name)]):
            return name + path
    return f"output{path}"
