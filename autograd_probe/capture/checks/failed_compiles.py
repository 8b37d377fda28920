"""Describes a write in place that spoils a saved tensor of the same compiled graph, so that compiling it fails."""

from __future__ import annotations

import contextlib

from autograd_probe import events
from autograd_probe.capture.internals.code import is_torchs
from autograd_probe.capture.internals.compiled_functions import Unreadable
from autograd_probe.capture.internals.failed_compiles import spoiled_trace
from autograd_probe.capture.state.provenance import next_serial
from autograd_probe.capture.state.sites import stack_of_traceback
from autograd_probe.capture.state.traced_stacks import lines_of, stack_below
from autograd_probe.source.lines import Origin, Stack


def failure_to_compile(error: BaseException, base: Stack | None) -> events.SpoiledInCompile | None:
    """`base` is the stack of the module call in progress."""
    spoiled = None
    with contextlib.suppress(Unreadable):
        spoiled = spoiled_trace(error)
    if spoiled is None or error.__traceback__ is None:
        return None
    raised = caller = stack_of_traceback(error.__traceback__, base)
    while caller.caller is not None and caller.line.origin not in (Origin.USER, Origin.LIBRARY):
        caller = caller.caller
    trace = spoiled.trace
    lines = lines_of(trace.values)
    saver, writer = trace.values[spoiled.saver], trace.values[spoiled.write]
    _, shape, _, version = spoiled.modification
    operation = events.Operation(stack_below(caller, lines[spoiled.saver]), saver.kind.name)
    stack = stack_below(caller, lines[spoiled.write])
    write = events.Write(stack, writer.kind.name, next_serial(), version, version + 1)
    write.through_view, write.has_plain_form = writer.writes_through_view, writer.kind.has_plain_form
    layers = [layer for _, layer in writer.modules[-1:] if is_torchs(layer)]  # Dynamo leaves out the frames of these
    if layers:
        write.module = f"nn.{layers[0].__name__}"
    return events.SpoiledInCompile(raised, events.Saved(operation, shape, version, spoiled.slot), write)
