"""What happens around each call of the engine, which both backward() and grad() go through."""

from __future__ import annotations

import functools
from types import FrameType
from typing import Any

from torch.overrides import TorchFunctionMode

from autograd_probe import events
from autograd_probe.capture.checks.registry import Checks
from autograd_probe.capture.hooks.iterations import IterationEnds
from autograd_probe.capture.internals.compiled_functions import is_compiled_autograd_on
from autograd_probe.capture.internals.compilers import compile_context, hide_from_compiler, transform_level
from autograd_probe.capture.internals.modes import insert_mode, remove_mode
from autograd_probe.capture.internals.nodes import engine_arguments, next_sequence_number
from autograd_probe.capture.plans.reader import GraphReader
from autograd_probe.capture.state.op import NO_BACKWARDS, BackwardMark, Backwards
from autograd_probe.capture.state.part import Part, guarded, without_gc
from autograd_probe.capture.state.running import RunningBackward
from autograd_probe.capture.state.sites import stack_at
from autograd_probe.capture.tracking.arrivals import GradientArrivals
from autograd_probe.capture.tracking.op_records import OpRecords
from autograd_probe.source.lines import TorchPart


class Engine(Part):
    """`open` and `prepare` are apart, so that the wrapper has the record to close before anything is changed."""

    reader: GraphReader
    arrivals: GradientArrivals
    records: OpRecords
    checks: Checks
    iterations: IterationEnds

    @guarded
    def open(self, frame: FrameType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> RunningBackward | None:
        if transform_level() is not None or compile_context():
            return None
        self.iterations.end_hand_updates()
        self.iterations.end_compiled_steps()
        thread = self.thread
        stack = stack_at(frame, thread.module_call)
        if stack.passes(TorchPart.DRY_RUN):
            return None
        if self.context.may_sleep and thread.backward is None:
            self.context.emit(events.Form(stack, next_sequence_number() - thread.first_new_node))
        return RunningBackward(stack, engine_arguments(args, kwargs), thread.backward, dict(vars(thread)))

    @guarded
    def prepare(self, backward: RunningBackward) -> None:
        self.context.backwards.append(backward)
        self.thread.backward = backward
        self.thread.grad_off = ()
        if self.context.is_recording:
            self._prepare(backward)
        elif self.context.may_sleep:
            self.checks.before_unrecorded_backward(backward)

    @without_gc
    def _prepare(self, backward: RunningBackward) -> None:
        self.reader.read(backward)
        if not backward.is_read:
            return
        if backward.arguments.accumulate_grad:
            self.arrivals.before_backward(backward)
        self.context.emit(backward.event)
        self.checks.before_backward(backward)
        if backward.plan.has_compiled and not self.context.has_hooks_regions:  # their hooks may run the user's code
            self._spare_compiled_nodes(backward)
        if is_compiled_autograd_on():  # it would trace the checks' hooks into its graph
            _remove_node_hooks(backward)
        _mark_operations(backward)
        if not backward.arguments.retain_graph:
            self.context.latest_freeing_backward = backward.event.serial
            for leaf in backward.leaves:
                leaf.awaits_backward = False
        backward.first_node = next_sequence_number()
        # The mode is off while it handles `backward()`. Back on, it sees what hooks and recomputations do.
        backward.has_inserted_mode = not self.context.sees_operations()
        insert_mode(self.context.mode)

    def _spare_compiled_nodes(self, backward: RunningBackward) -> None:
        """The mode has nothing to see in a compiled backward. The engine puts it back on for the next node."""
        graph = backward.graph
        hook = functools.partial(_take_mode_off, self.context.mode)
        for node, op in zip(graph.nodes, graph.ops, strict=True):
            if op is not None and op.is_compiled:
                backward.node_hooks.append(node.register_prehook(hook))

    @guarded
    def close(self, backward: RunningBackward, results: Any, error: BaseException | None) -> None:
        """This is called a second time if an interrupt cuts the first short."""
        if backward not in self.context.backwards:
            return
        try:
            if backward.has_inserted_mode:
                remove_mode(self.context.mode)
            _remove_node_hooks(backward)
        finally:
            self.thread.backward = backward.outer
            self.thread.grad_off = backward.caller.get("grad_off", ())
            for guest in backward.guests:
                if guest.get("host") is backward:  # it must not keep the graph and the modules alive
                    guest.clear()
                    guest["unclaimed_saves"] = []
            self.context.backwards.remove(backward)
        backward.has_failed = error is not None
        if self.context.is_recording and backward.is_read:
            self._conclude(backward, results)
        self.thread.first_new_node = next_sequence_number()
        if error is not None:
            self.records.forget_criteria()
            event = backward.event if backward.is_read else None
            self.context.emit(events.Interrupted(type(error).__name__, event))
        if isinstance(error, Exception):
            self.checks.after_error(error, backward)

    def _conclude(self, backward: RunningBackward, results: Any) -> None:
        self.arrivals.after_backward(backward)
        if not backward.has_failed and not backward.arguments.accumulate_grad:
            backward.results = results
            self.records.note_grad_results(backward)
        self.checks.after_backward(backward)


def _take_mode_off(mode: TorchFunctionMode, _: object) -> None:
    remove_mode(mode)


hide_from_compiler(_take_mode_off.__code__, callees_too=True)


def _remove_node_hooks(backward: RunningBackward) -> None:
    for hook in backward.node_hooks:
        hook.remove()


def _mark_operations(backward: RunningBackward) -> None:
    """Leave the backward's mark on all that it runs through, so that a later error can name it."""
    graph = backward.graph
    ops = graph.distinct_ops
    if backward.arguments.inputs:
        ops = graph.ops_of(backward.plan.executed)
    freed: BackwardMark | None = backward.mark
    retained = None
    if backward.arguments.retain_graph:
        freed, retained = retained, freed
    only_this = Backwards(freed, retained)
    for op in ops:
        earlier = op.backwards
        if earlier is NO_BACKWARDS:
            op.backwards = only_this
        else:
            op.backwards = Backwards(earlier.freed or freed, earlier.retained or retained)
