"""Says of each backward whether DistributedDataParallel will average it, and explains DDP's two errors."""

from __future__ import annotations

import ast

from autograd_probe import events
from autograd_probe.capture.checks.check import Check
from autograd_probe.capture.internals.errors import TorchError, recognise
from autograd_probe.capture.state.op import Op
from autograd_probe.capture.state.provenance import Leaf
from autograd_probe.capture.state.running import RunningBackward, RunningOp
from autograd_probe.capture.tracking.ddp import DdpReducers, Obstacle, Reducer, trainable_parameters
from autograd_probe.source.lines import Stack, TorchPart
from autograd_probe.source.syntax import expression_at


class DdpFaults(Check):
    ddp: DdpReducers

    def before_backward(self, backward: RunningBackward) -> None:
        if not self.ddp.any_model or not backward.arguments.accumulate_grad:
            return
        nesting = [backward]  # the outermost first
        while nesting[0].outer is not None and nesting[0].outer.is_read:
            nesting.insert(0, nesting[0].outer)
        outermost = nesting[0]
        checkpoint = _running_operation(backward.outer)
        for leaf, shares in zip(backward.leaves, backward.plan.groups, strict=True):
            if not shares or leaf.record is None:
                continue
            reducer = self.ddp.of_parameter(leaf.record)
            if reducer is None:
                continue
            if reducer.verdict is None or reducer.verdict.serial != outermost.event.serial:
                reducer.settle()
                reducer.verdict = events.DdpBackward(
                    reducer.model, outermost.event.serial, *_obstacle(reducer, nesting)
                )
                self.context.emit(reducer.verdict)
            reducer.backwards.setdefault(leaf.record, [])[2:] = [(backward.stack, checkpoint)]
            reducer.latest_backward = outermost.stack

    def after_error(self, error: Exception, failed: RunningBackward | RunningOp | None) -> None:
        known = recognise(error)
        if known is TorchError.DDP_UNFINISHED and failed is None:
            self.context.explain(error, self._unused())
        elif known is TorchError.DDP_MARKED_TWICE and isinstance(failed, RunningBackward):
            failure = self._marked_twice(failed) or self._used_outside(failed)
            if failure is not None:
                if failed.is_read:
                    failure.interrupted = failed.event
                self.context.explain(error, failure)

    def _unused(self) -> events.DdpUnused:
        """The running model has refused a forward, since the previous backward left some of its parameters out."""
        thread = self.thread
        assert thread.module is not None and thread.module_record is not None and thread.module_call is not None
        reducer = self.ddp.of_model(thread.module_record)
        missing = 0
        if reducer.latest_backward is not None:
            for leaf in map(self.tensors.leaf, trainable_parameters(thread.module)):
                if leaf.record and leaf.record not in reducer.backwards:
                    missing |= leaf.leaf_mask
        left_out = [
            (_name_of_output(reducer.forward, path), operation)
            for path, operation, leaf_mask in reducer.outputs
            if leaf_mask & missing and reducer.forward
        ]
        parameters = self.tensors.parameters_in(missing)
        return events.DdpUnused(thread.module_call, reducer.model, parameters, left_out, reducer.latest_backward)

    def _marked_twice(self, backward: RunningBackward) -> events.DdpMarkedTwice | None:
        for reducer in self.ddp.reducers.values():
            twice = [parameter for parameter, callers in reducer.backwards.items() if len(callers) > 1]
            if twice:
                return events.DdpMarkedTwice(backward.stack, reducer.model, twice, reducer.backwards[twice[0]][:2])
        return None

    def _used_outside(self, backward: RunningBackward) -> events.DdpMarkedTwice | None:
        """With find_unused_parameters=True, DDP itself marks the parameters that its outputs don't depend on."""
        if not backward.is_read:
            return None
        inside: set[Leaf] = set()
        outside: dict[Leaf, Op] = {}
        for op in sorted(backward.graph.distinct_ops, key=lambda op: op.serial):
            if op.stack is not None and _passes_wrapper(op.stack):
                inside.update(op.leaves)
            else:
                for leaf in op.leaves:
                    outside.setdefault(leaf, op)
        for reducer in self.ddp.reducers.values():
            uses = {
                leaf.record: op
                for leaf, op in outside.items()
                if leaf not in inside and leaf.record and leaf.record in reducer.backwards
            }
            if uses:
                first = min(uses.values(), key=lambda op: op.serial)
                return events.DdpMarkedTwice(backward.stack, reducer.model, list(uses), [], first.described())
        return None


def _obstacle(reducer: Reducer, nesting: list[RunningBackward]) -> Obstacle:
    """Return why DDP won't average a backward, which is given with those that it is nested in."""
    if reducer.is_armed or reducer.is_in_forward:  # Lightning arms it itself, for a backward inside the forward
        return "", None
    graphs = [backward.graph for backward in nesting]
    ops = [op for graph in graphs for op in graph.ops if op is not None]
    stacks = {op.stack for op in ops if op.stack is not None}
    # Under torch.compile, a stack may lack DDP's forward, and the whole call may count as one operation.
    is_from_call = any(reducer.serial < op.serial < reducer.end_serial or op.module is reducer.model for op in ops)
    if is_from_call or any(map(_passes_wrapper, stacks)):
        return reducer.why_unarmed
    for op in ops:
        if op.stack and op.module and reducer.model in op.module.lineage():
            return "bypassed", _outermost_module_call(op.stack)
    is_all_seen = all(op.stack is not None for op in ops)
    if is_all_seen and not reducer.why_unarmed[0]:
        return "bypassed", None
    return reducer.why_unarmed


def _passes_wrapper(stack: Stack) -> bool:
    """Whether DDP's own forward ran. It also does for `model.forward(x)`, which is no call of a module."""
    return any(TorchPart.DDP in line.code.torch_parts for line in stack)


def _outermost_module_call(stack: Stack) -> Stack | None:
    found = None
    while stack.caller is not None:
        if stack.line.function == "forward":
            found = stack.caller
        stack = stack.caller
    return found


def _running_operation(backward: RunningBackward | None) -> events.Operation | None:
    if backward is None:
        return None
    number = backward.running_node()
    if number is None:
        return None
    op = backward.graph.ops[number]
    return op.described() if op else None


def _name_of_output(forward: Stack, path: str) -> str:
    """Return what the caller of the forward calls the part of its result at the subscripts `path`."""
    located = expression_at(forward.innermost)
    index = path[1:-1]
    match located and located[0].parents.get(located[1]):
        case ast.Assign(targets=[ast.Tuple(elts=elements)]) if index.isdigit() and int(index) < len(elements):
            return ast.unparse(elements[int(index)])
        case ast.Assign(targets=[ast.Name(id=name)]):
            return name + path
    return f"output{path}"
