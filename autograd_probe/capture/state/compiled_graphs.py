"""What is known of each graph that torch.compile has built. It is worked out once, and dies with the compiled code."""

from __future__ import annotations

import contextlib
import functools
import weakref
from dataclasses import dataclass
from types import FrameType
from typing import NamedTuple

import torch
from torch import Tensor, fx

from autograd_probe.capture.internals import compiled_functions
from autograd_probe.capture.internals.compiled_functions import Unreadable
from autograd_probe.capture.internals.derivatives import COMPILED_REGION
from autograd_probe.capture.internals.functions import UNSEEN, Kind
from autograd_probe.capture.internals.traced_graphs import read_trace
from autograd_probe.capture.internals.traces import Step, Trace
from autograd_probe.capture.state.masks import indices, union
from autograd_probe.capture.state.provenance import Detached, Provenance
from autograd_probe.capture.state.traced_stacks import lines_of, stack_below
from autograd_probe.source.lines import Line, Stack

CALL = "autograd_probe compiled"  # the key of a `CompiledCall` in its node's metadata
_WHOLE_GRAPH = Kind(COMPILED_REGION)
_FLAT = frozenset("round floor ceil trunc fix sign sgn floor_divide floordiv".split())  # their derivative is zero


@dataclass(eq=False)
class Inside:
    """The inside of one graph. Arguments and results are those of its custom Function, by their positions."""

    trace: Trace
    lines: list[tuple[Line, ...]]  # of each step
    results: list[int | None]  # the value of each
    is_outline: bool = False  # it has only a step for each result, whose operands are the arguments that it reaches

    @functools.cached_property
    def with_history(self) -> list[int]:
        return [position for position, argument in enumerate(self.trace.arguments) if argument.has_history]

    def stack_of(self, value: int, caller: Stack) -> Stack:
        """Return the stack of the step that makes this value."""
        return stack_below(caller, self.lines[value - len(self.trace.arguments)])


class CallInputs(NamedTuple):
    """All that the provenance of a compiled graph's values depends on. Many calls share one."""

    caller: Stack
    sources: tuple[Provenance | None, ...]  # for each argument
    edges: tuple[int, ...]  # the arguments that are tensors, and so have an entry in the node's `next_functions`
    grad_off: Stack | None  # the line that had switched gradients off before the call
    numbers: dict[int, Detached]  # by the value of a sum, a summand that came from a tensor by way of Python


class CompiledCall(NamedTuple):
    inside: Inside
    inputs: CallInputs
    storages: dict[int, int]  # for the id of an argument's or a result's storage, its value; leaves are left out


_outlines: weakref.WeakKeyDictionary[type, Inside | None] = weakref.WeakKeyDictionary()
_traced: weakref.WeakKeyDictionary[type, Inside | None] = weakref.WeakKeyDictionary()
_graphs: weakref.WeakKeyDictionary[fx.GraphModule, Inside | None] = weakref.WeakKeyDictionary()


def outline_of(function: type) -> Inside | None:
    """Return what the compiled backward shows, or None if this torch doesn't let it be read."""
    if function not in _outlines:
        _outlines[function] = None
        with contextlib.suppress(Unreadable):
            _outlines[function] = _outline(function)
    return _outlines[function]


def traced_inside(function: type, frame: FrameType) -> Inside | None:
    """Return all the steps, or else the outline. They can be found only from the `frame` that applies the Function."""
    if function not in _traced:
        outline = _traced[function] = outline_of(function)
        if outline is not None:
            with contextlib.suppress(Unreadable):
                _traced[function] = _read_inside(function, frame, outline)
    return _traced[function]


def inside_of_graph(graph: fx.GraphModule, arguments: tuple[object, ...]) -> Inside | None:
    """Return the steps of a graph that is about to run, with Dynamo's own arguments and results."""
    if graph not in _graphs:
        _graphs[graph] = None
        with contextlib.suppress(Unreadable):
            trace = read_trace(graph, len(arguments), torch.is_grad_enabled())
            _settle_histories(trace, [isinstance(each, Tensor) and each.requires_grad for each in arguments])
            _graphs[graph] = Inside(trace, lines_of(trace.steps), trace.outputs)
    return _graphs[graph]


def _outline(function: type) -> Inside:
    reach = compiled_functions.reach_of(function)
    argument_count, result_count = compiled_functions.counts_of(function)
    with_history = compiled_functions.arguments_with_history(function)
    trace = Trace([Step(UNSEEN, (), position in with_history) for position in range(argument_count)])
    results: list[int | None] = [None] * result_count
    for result, arguments in reach.items():
        results[result] = argument_count + len(trace.steps)
        trace.steps.append(Step(_WHOLE_GRAPH, tuple(indices(arguments)), has_history=True))
    return Inside(trace, [()] * len(reach), results, is_outline=True)


def _read_inside(function: type, frame: FrameType, outline: Inside) -> Inside:
    graph, _ = compiled_functions.running_graph(frame)
    trace = read_trace(graph, len(outline.trace.arguments))
    results = [trace.final[position] for position in compiled_functions.written_arguments(function)]
    results += trace.outputs
    if len(results) > len(outline.results):
        raise Unreadable("Dynamo's graph has other outputs")
    results += [trace.bases[position] for position in compiled_functions.outputs_with_returned_base(function)]
    _settle_histories(trace, [argument.has_history for argument in outline.trace.arguments])
    if len(results) != len(outline.results) or not _agrees(trace, results, outline):
        raise Unreadable("Dynamo's graph reaches other arguments than the compiled backward")
    return Inside(trace, lines_of(trace.steps), results)


def _settle_histories(trace: Trace, of_arguments: list[bool]) -> None:
    """A fake tensor shows whether it had a history in the end, but it may have got that from a later write."""
    for traced, has_history in zip(trace.arguments, of_arguments, strict=True):
        traced.has_history = has_history
    for step in trace.steps:
        step.has_history &= any(trace.values[operand].has_history for operand in step.operands)


def _agrees(trace: Trace, results: list[int | None], outline: Inside) -> bool:
    """Check the steps against the backward that was really compiled, which leaves out what can only give zeros."""
    most = [each.has_history << position for position, each in enumerate(trace.arguments)]
    least = list(most)
    for step in trace.steps:
        passing = step.operands if step.has_history else ()
        most.append(union(most[operand] for operand in passing))
        least.append(0 if _may_pass_nothing(step) else union(least[operand] for operand in passing))
    for value, outlined in zip(results, outline.results, strict=True):
        if outlined is None:
            continue
        arguments = sum(1 << position for position in outline.trace.values[outlined].operands)
        if value is None or least[value] & ~arguments or arguments & ~most[value]:
            return False
    return True


def _may_pass_nothing(step: Step) -> bool:
    return step.is_opaque or step.kind.stem in _FLAT or (step.kind.stem == "mul" and 0 in step.numbers)
