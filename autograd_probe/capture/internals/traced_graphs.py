"""Turns the FX graph that Dynamo traced into a `Trace`. It only reads the graph, and runs none of it."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import operator
import re
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor, fx

from autograd_probe.capture.internals.compiled_functions import Unreadable, reading, running_graph, written_name
from autograd_probe.capture.internals.derivatives import WRITE_TO_VIEW, derivative_name
from autograd_probe.capture.internals.fake_tensors import (
    is_floating,
    is_view_of,
    memory_of,
    memory_saved_by,
    nodes_between,
    requires_grad,
)
from autograd_probe.capture.internals.functions import KINDS, Kind, Role, torch_kind
from autograd_probe.capture.internals.nodes import (
    Node,
    sequence_number,
)
from autograd_probe.capture.internals.traces import Step, Trace
from autograd_probe.source.traced_calls import TracedFrame

_FRAME = re.compile(r'^  File "(.*)", line (\d+), in (.*)\n(?:    .*\n(?:    ( *)[~^]+\n)?)?', re.MULTILINE)
# These run their first subgraph on the arguments that follow it.
_WRAPPING = ("tag_activation_checkpoint", "wrap_activation_checkpoint", "wrap", "invoke_subgraph")
_RENAMED = {"_get_data_attr": "data", "__add__": "add", "__sub__": "sub", "__mul__": "mul", "__truediv__": "div"}
_WHAT_SLICES_SAVE = ("dim", "index", "start", "end", "step", "self_sym_sizes")
_VIEW = Kind("view")
_WRITE_THROUGH_VIEW = Kind("write to a view")

_functions_traced: weakref.WeakKeyDictionary[fx.GraphModule, set[tuple[str, str]]] = weakref.WeakKeyDictionary()


@dataclass(eq=False)
class _Variable:
    """A tensor of the graph, whose value changes with each write to it."""

    example: Any  # Dynamo's fake tensor, as it was at the end of the trace
    value: int
    base: _Variable | None = None
    base_value: int = 0  # that of the base when `value` was made
    has_unseen_history: bool = False  # an older Dynamo doesn't run `x[i] = y` on its fake tensors

    @property
    def has_history(self) -> bool:
        return requires_grad(self.example) or (self.base or self).has_unseen_history


@reading()
def read_trace(graph: fx.GraphModule, argument_count: int, is_grad_enabled: bool = True) -> Trace:
    """AOTAutograd puts the graph's own buffers before its inputs, so there may be more arguments than placeholders."""
    placeholders = [node for node in graph.graph.nodes if node.op == "placeholder"]
    if argument_count < len(placeholders):
        raise Unreadable("AOTAutograd has merged some arguments")
    examples = [None] * (argument_count - len(placeholders)) + [node.meta["example_value"] for node in placeholders]
    trace = Trace([_described(Kind(""), (), example, has_history=False) for example in examples])
    trace.memory = list(map(memory_of, examples))
    variables = [_Variable(each, at) if isinstance(each, Tensor) else None for at, each in enumerate(examples)]
    reader = _Reader(trace, is_grad_enabled)
    outputs = reader.run(graph, variables[argument_count - len(placeholders) :])
    trace.outputs = [reader.value_of(each) if each else None for each in outputs]
    trace.bases = [reader.value_of(each.base or each) if each else None for each in outputs]
    trace.final = [reader.value_of(each) if each else None for each in variables]
    return trace


class _Reader:
    def __init__(self, trace: Trace, is_grad_enabled: bool) -> None:
        self._trace = trace
        self._is_grad_enabled = is_grad_enabled

    def run(self, graph: fx.GraphModule, arguments: list[Any]) -> Any:
        """Add the graph's steps, and return the variables of its outputs."""
        given = iter(arguments)
        known: dict[fx.Node, Any] = {}
        for node in graph.graph.nodes:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), known.__getitem__)
            if node.op == "output":
                return args[0]
            if node.op == "placeholder":
                known[node] = next(given)
            elif node.op == "get_attr":
                attribute = operator.attrgetter(node.target)(graph)
                known[node] = attribute if isinstance(attribute, fx.GraphModule) else None
            elif node.op == "call_module":
                raise Unreadable("Dynamo did not trace into a module")
            else:
                known[node] = self._call(node, args, kwargs)
        raise Unreadable("the graph has no output")

    def value_of(self, variable: _Variable) -> int:
        """A view has a new value once its base has been written to."""
        base = variable.base
        if base is not None and base.value != variable.base_value:
            step = _described(_VIEW, (base.value,), variable.example, variable.has_history)
            step.is_view = True
            variable.value, variable.base_value = self._add(step, variable.example), base.value
        return variable.value

    def _add(self, step: Step, example: object) -> int:
        self._trace.steps.append(step)
        self._trace.memory.append(memory_of(example))
        return len(self._trace.memory) - 1

    def _call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        """Return what a call gives: a variable, a list of them, or None for anything that no tensor's values feed."""
        name = getattr(node.target, "__name__", node.target)
        is_higher_order = bool(args) and any(isinstance(each, fx.GraphModule) for each in args)
        if name == "_set_grad_enabled":
            self._is_grad_enabled = args[0]
            return None
        if node.target is operator.getitem and isinstance(args[0], (list, tuple)):
            return args[0][args[1]]
        if is_higher_order and name in _WRAPPING:
            return self.run(args[0], [each for each in args[1:] if not isinstance(each, str)])
        kind = _kind_of(node, args)
        if kind is None:
            return None
        operands = list(_variables_in((args, tuple(kwargs.values()))))
        if kind.reads_only_first or kind.role is Role.ESCAPE:
            operands = operands[:1]
        call = _Call(node, kind, args, operands, is_higher_order)
        if kind.is_special and kind.stem != "register_hook":
            raise Unreadable(f"the graph calls {kind.name}")
        if "out" in kwargs:
            return self._write(call, kwargs["out"])
        if operands and (kind.is_inplace or kind.role is Role.ASSIGN or _has_inplace_option(node, args, kwargs)):
            return self._write(call, args[0])
        return self._results(call, node.meta.get("example_value"))

    def _results(self, call: _Call, example: Any) -> Any:
        if isinstance(example, (list, tuple)):
            return [self._results(call.for_result(each), each) for each in example]
        if not isinstance(example, (Tensor, torch.SymFloat)):
            return None
        for operand in call.operands:
            if operand.example is example:  # as from `float()` on what is a float already
                return operand
        inherits_unseen = any(each.has_history and not requires_grad(each.example) for each in call.operands)
        has_history = requires_grad(example) or (inherits_unseen and is_floating(example))
        step = self._step(call, example, self._is_grad_enabled and has_history)
        step.is_view = bool(call.operands) and is_view_of(example, call.operands[0].example)
        variable = _Variable(example, self._add(step, example), has_unseen_history=inherits_unseen and step.has_history)
        if step.is_view:
            variable.base = call.operands[0].base or call.operands[0]
            variable.base_value = variable.base.value
        return variable

    def _write(self, call: _Call, target: Any) -> Any:
        if isinstance(target, (list, tuple)):
            return [self._write(call, each) for each in target]
        if not isinstance(target, _Variable) or not isinstance(target.example, Tensor):  # as in `count += x.sum()`
            return self._results(call, call.node.meta.get("example_value"))
        if self._is_grad_enabled and is_floating(target.example) and any(each.has_history for each in call.operands):
            (target.base or target).has_unseen_history = not target.example.requires_grad
        keeps_history = not self._is_grad_enabled and target.has_history
        has_history = target.has_history and not keeps_history and call.kind.stem != "detach"
        base, slot = target.base, _slot_written(call, target)
        if base is not None and slot is not None:  # autograd too makes one node of this, on top of the vector's
            call = dataclasses.replace(call, operands=[base, *call.operands[1:]])
        written = call.operands[0] if slot is not None else target
        step = self._step(call, written.example, has_history)
        step.is_write = call.kind.stem != "detach"
        step.writes_through_view = target.example._base is not None
        if slot is not None:
            step.slot, step.node_name = slot, WRITE_TO_VIEW
            step.assigns_to_itself = call.kind.role is Role.ASSIGN and call.operands[-1].base is target
        value = self._add(step, written.example)
        if keeps_history:
            return target
        written.value = value
        if base is not None and written is target:
            step = _described(_WRITE_THROUGH_VIEW, (base.value, target.value), base.example, has_history)
            step.is_view = True
            base.value = target.base_value = self._add(step, base.example)
        return target

    def _step(self, call: _Call, example: Any, has_history: bool) -> Step:
        node, kind = call.node, call.kind
        has_history = has_history and not kind.is_factory and kind.torch_name not in ("detach", "data")
        step = _described(kind, tuple(map(self.value_of, call.operands)), example, has_history)
        step.frames = _frames_in(node.meta.get("stack_trace") or "")
        step.modules = tuple(node.meta.get("nn_module_stack", {}).values())
        step.numbers = tuple(each for each in call.args if type(each) in (int, float))
        step.is_without_grad = not self._is_grad_enabled
        step.is_opaque = call.is_higher_order or not kind.torch_name
        if has_history:
            own_nodes, _ = nodes_between(example, [each.example for each in call.operands])
            step.saves = frozenset(memory for own in own_nodes for memory in memory_saved_by(own))
            _note_positions(step, own_nodes)
            if not example._version and not example.is_leaf:
                step.derivative = derivative_name(example.grad_fn)
                step.sequence_number = sequence_number(example.grad_fn)
        return step


@dataclass
class _Call:
    node: fx.Node
    kind: Kind
    args: Any
    operands: list[_Variable]
    is_higher_order: bool

    def for_result(self, example: object) -> _Call:
        """Of several results, each may depend on only some operands, as those of `broadcast_tensors` do."""
        _, reached = nodes_between(example, [each.example for each in self.operands])
        if not reached:
            return self
        operands = [each for each in self.operands if id(each.example) in reached or not requires_grad(each.example)]
        return _Call(self.node, self.kind, self.args, operands, self.is_higher_order)


def _has_inplace_option(node: fx.Node, args: Any, kwargs: Any) -> bool:
    """Layers such as nn.Dropout pass it by position."""
    if inspect.isfunction(node.target):
        kwargs = {**kwargs, **dict(zip(inspect.signature(node.target).parameters, args, strict=False))}
    return bool(kwargs.get("inplace")) and kwargs.get("training", True) is True


def _slot_written(call: _Call, target: _Variable) -> int | None:
    """Return which element of a vector `v[i] = ...` or `v[i] += ...` writes to."""
    if not call.operands or call.operands[0] is not target or not call.kind.is_arithmetic:
        return None
    vector = target.base or target
    if vector.example.dim() != 1 or type(vector.example.shape[0]) is not int:
        return None
    if call.kind.role is Role.ASSIGN:
        index = call.args[1]
        return index % len(vector.example) if type(index) is int and vector is target else None
    offset = target.example.storage_offset() - vector.example.storage_offset()
    if vector is target or target.example.dim() or type(offset) is not int:
        return None
    return offset // max(int(vector.example.stride(0)), 1)


def _kind_of(node: fx.Node, args: Any) -> Kind | None:
    """Return the kind of the function that the mode would have seen, had the line run uncompiled."""
    target: Any = node.target
    if target is getattr:
        attribute = getattr(Tensor, args[1], None)
        return KINDS[attribute.__get__] if hasattr(attribute, "__get__") else None
    if node.op == "call_method":
        return KINDS[getattr(Tensor, target)] if hasattr(Tensor, target) else Kind(target)
    name = target.__name__
    if target is getattr(operator, name, None):
        is_reflected = name in ("sub", "truediv") and not isinstance(args[0], _Variable)
        name = f"__r{name}__" if is_reflected else f"__{name.rstrip('_')}__"
        return _named_kind(name)
    if name in _RENAMED:
        return _named_kind(name)
    return KINDS[target]


@functools.cache
def _named_kind(name: str) -> Kind:
    return torch_kind(_RENAMED.get(name, name))


def _described(kind: Kind, operands: tuple[int, ...], example: object, has_history: bool) -> Step:
    step = Step(kind, operands, has_history)
    if isinstance(example, Tensor):
        step.is_discrete = not is_floating(example)
        step.is_view_of_vector = example._base is not None and example._base.dim() == 1
        # Comparing a symbolic size would add a guard to the graph.
        step.shape = tuple(size.node.hint if isinstance(size, torch.SymInt) else size for size in example.shape)
        step.is_scalar = all(type(size) is int and size == 1 for size in example.shape)
    return step


def _variables_in(value: object) -> Iterator[_Variable]:
    if isinstance(value, _Variable):
        yield value
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from _variables_in(item)


def functions_traced(frame: FrameType) -> set[tuple[str, str]]:
    """Return the file and name of each function that went into the graph which is being run above that frame."""
    try:
        graph, _ = running_graph(frame)
    except Unreadable:
        return set()
    if graph not in _functions_traced:
        stack_traces = {node.meta.get("stack_trace") or "" for node in graph.graph.nodes}
        _functions_traced[graph] = {(each.file, each.function) for text in stack_traces for each in _frames_in(text)}
    return _functions_traced[graph]


@functools.lru_cache(maxsize=4096)
def _frames_in(stack_trace: str) -> tuple[TracedFrame, ...]:
    """Dynamo keeps a node's stack only as the text of a traceback. Newer releases underline the expression there."""
    frames = []
    for found in _FRAME.finditer(stack_trace):
        file, number, function, before_underline = found.groups()
        column = None if before_underline is None else len(before_underline)
        frames.append(TracedFrame(file, int(number), written_name(function), column))
    return tuple(frames)


def _note_positions(step: Step, nodes: list[Node]) -> None:
    """Keep what `slices.py` reads from the node of a join or a slice. Of an `Index`, it knows no positions."""
    if step.kind.role is not Role.JOIN and step.kind.stem not in ("getitem", "select", "narrow"):
        return
    if step.kind.role is not Role.JOIN:
        step.node_name = "Index"
    if len(nodes) != 1 or derivative_name(nodes[0]) not in ("Cat", "Stack", "Select", "Slice"):
        return
    attributes = {f"_saved_{name}": getattr(nodes[0], f"_saved_{name}", None) for name in _WHAT_SLICES_SAVE}
    numbers = [*attributes.values(), *(attributes["_saved_self_sym_sizes"] or ())]
    if not any(isinstance(number, torch.SymInt) for number in numbers):
        step.node_name = derivative_name(nodes[0])
        step.node_attributes = attributes
