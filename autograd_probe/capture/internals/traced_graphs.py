"""Turns the FX graph that Dynamo traced into a flat list of steps. It only reads the graph, and runs none of it.

A value is given by its number: the graph's arguments come first, and then each step makes one. So an operation with
several results is several steps, and a write in place makes a new value of its target.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import operator
import re
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import Tensor, fx

from autograd_probe.capture.internals.compiled_functions import Unreadable, reading, running_graph, written_name
from autograd_probe.capture.internals.derivatives import WRITE_TO_VIEW, derivative_name
from autograd_probe.capture.internals.functions import KINDS, Kind, Role, torch_kind
from autograd_probe.capture.internals.nodes import (
    ACCUMULATE_GRAD,
    Node,
    is_hooked,
    raw_saved,
    saved_slots,
    sequence_number,
    unpack,
)
from autograd_probe.interrupts import let_interrupt_pass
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
class Step:
    """One result of one operation."""

    kind: Kind
    operands: tuple[int, ...]  # the values among its arguments, in their order
    has_history: bool
    frames: tuple[TracedFrame, ...] = ()  # the outermost first; Dynamo leaves out those of torch.nn
    modules: tuple[tuple[str, type], ...] = ()  # the path and class of each that is running, the outermost first
    numbers: tuple[float, ...] = ()  # its constant arguments
    is_discrete: bool = False  # its type can't have a history
    is_scalar: bool = False
    shape: tuple[int | None, ...] = ()  # as it was traced; None for a size that depends on values
    is_view: bool = False  # it only gives its operand's memory another form
    is_view_of_vector: bool = False
    is_write: bool = False
    writes_through_view: bool = False
    slot: int | None = None  # the element of a vector that it wrote to
    assigns_to_itself: bool = False  # as the assignment does that ends `v[0] *= 2`
    derivative: str = ""  # the name of its result's node, unless a later write has replaced that
    sequence_number: int | None = None  # of that node
    is_without_grad: bool = False  # grad mode was off
    is_opaque: bool = False  # it has a backward of its own, which may pass nothing to an operand
    node_name: str = ""  # for a slice or a join, what its node would be called
    node_attributes: dict[str, Any] = field(default_factory=dict)  # and what that would say of the positions
    saves: frozenset[int] = frozenset()  # the memory that its backward needs, as in `Trace.memory`


@dataclass(eq=False)
class Trace:
    """What a compiled graph computes."""

    arguments: list[Step]  # these only describe the tensors
    steps: list[Step] = field(default_factory=list)
    memory: list[int | None] = field(default_factory=list)  # for each value; equal for those that share a storage
    outputs: list[int | None] = field(default_factory=list)  # None for what is no tensor
    bases: list[int | None] = field(default_factory=list)  # for each output, the value of which it is a view, or itself
    final: list[int | None] = field(default_factory=list)  # for each argument, its value at the end

    @functools.cached_property
    def values(self) -> list[Step]:
        return self.arguments + self.steps

    @functools.cached_property
    def written(self) -> dict[int, int]:
        """For each argument whose memory the graph writes to, the value of the first such write."""
        first_writes = {self.memory[at]: at for at, step in reversed(list(enumerate(self.values))) if step.is_write}
        memories = enumerate(self.memory[: len(self.arguments)])
        return {position: first_writes[memory] for position, memory in memories if memory and memory in first_writes}


@dataclass(eq=False)
class _Variable:
    """A tensor of the graph, whose value changes with each write to it."""

    example: Any  # Dynamo's fake tensor, as it was at the end of the trace
    value: int
    base: _Variable | None = None
    base_value: int = 0  # that of the base when `value` was made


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
            has_history = variable.example.requires_grad
            step = _described(_VIEW, (base.value,), variable.example, has_history)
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
        has_history = self._is_grad_enabled and getattr(example, "requires_grad", False)
        step = self._step(call, example, has_history)
        step.is_view = bool(call.operands) and _is_view(example, call.operands[0].example)
        variable = _Variable(example, self._add(step, example))
        if step.is_view:
            variable.base = call.operands[0].base or call.operands[0]
            variable.base_value = variable.base.value
        return variable

    def _write(self, call: _Call, target: Any) -> Any:
        if isinstance(target, (list, tuple)):
            return [self._write(call, each) for each in target]
        if not isinstance(target, _Variable) or not isinstance(target.example, Tensor):  # as in `count += x.sum()`
            return self._results(call, call.node.meta.get("example_value"))
        keeps_history = not self._is_grad_enabled and target.example.requires_grad
        has_history = target.example.requires_grad and not keeps_history and call.kind.stem != "detach"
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
            own_nodes, _ = _nodes_between(example, call.operands)
            step.saves = frozenset(memory for own in own_nodes for memory in _saved_by(own))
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
        _, reached = _nodes_between(example, self.operands)
        if not reached:
            return self
        operands = [each for each in self.operands if each in reached or not _requires_grad(each.example)]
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
        step.is_discrete = not (example.is_floating_point() or example.is_complex())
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


# Dynamo's fake tensors have a real autograd graph, which tells what the FX graph doesn't.


def _requires_grad(example: object) -> bool:
    return isinstance(example, Tensor) and example.requires_grad


def _is_view(example: object, operand: object) -> bool:
    if not isinstance(example, Tensor) or not isinstance(operand, Tensor) or example._base is None:
        return False
    return example._base is operand or example._base is operand._base


def memory_of(example: object) -> int | None:
    if not isinstance(example, Tensor) or example.layout is not torch.strided:
        return None
    memory: int = example.untyped_storage()._cdata
    return memory


def _nodes_between(example: object, operands: list[_Variable]) -> tuple[list[Node], list[_Variable]]:
    """Return the nodes that one call made, and the operands that they lead to.

    Both are empty where a write has since given one of these tensors another node.
    """
    sources = [each for each in operands if _requires_grad(each.example)]
    if not isinstance(example, Tensor) or not example.requires_grad:
        return [], []
    if example._version or any(each.example._version and not each.example.is_leaf for each in sources):
        return [], []
    ends: dict[object, list[_Variable]] = {}
    for each in sources:
        tensor = each.example
        ends.setdefault(id(tensor) if tensor.is_leaf else (tensor.grad_fn, tensor.output_nr), []).append(each)
    nodes: list[Node] = []
    reached: list[_Variable] = []
    edges: list[tuple[Node, int]] = [(example.grad_fn, example.output_nr)]
    for node, result in edges:
        end = id(node.variable) if type(node) is ACCUMULATE_GRAD else (node, result)
        if end in ends:
            reached += ends[end]
        elif node is None or type(node) is ACCUMULATE_GRAD:
            return [], []
        elif node not in nodes:
            nodes.append(node)
            edges += [edge for edge in node.next_functions if edge[0] is not None]
    return nodes, reached


def _saved_by(node: Node) -> Iterator[int]:
    for slot in saved_slots(node):
        if any(map(is_hooked, raw_saved(node, slot))):
            continue
        try:
            tensors = unpack(node, slot)
        except RuntimeError as error:  # the graph has written to it since
            let_interrupt_pass(error)
            continue
        yield from filter(None, map(memory_of, tensors))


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
