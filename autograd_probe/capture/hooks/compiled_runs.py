"""Follows what autograd doesn't show of a compiled graph: its writes to arguments, and results without a Function."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from autograd_probe.capture.internals.nodes import next_sequence_number
from autograd_probe.capture.internals.tensors import safe_version_of
from autograd_probe.capture.state.compiled_graphs import Inside, inside_of_graph
from autograd_probe.capture.state.part import Part, guarded
from autograd_probe.capture.state.provenance import Detached, Provenance, next_serial
from autograd_probe.capture.state.sites import stack_at
from autograd_probe.capture.state.traced_stacks import callers_of_graph
from autograd_probe.capture.tracking.compiled_calls import CompiledCalls
from autograd_probe.capture.tracking.gradients import Gradients
from autograd_probe.capture.tracking.writes import Writes
from autograd_probe.source.lines import Stack


class RunningGraph(NamedTuple):
    inside: Inside
    versions: dict[int, int]  # of the arguments that it writes to, by their positions
    functions_applied: int  # so far
    first_node: int


class CompiledRuns(Part):
    compiled: CompiledCalls
    gradients: Gradients
    writes: Writes

    @guarded
    def before_run(self, graph: fx.GraphModule, args: tuple[Any, ...]) -> RunningGraph | None:
        thread = self.thread
        if thread.steps and not thread.steps[-1].is_in_closure:
            return None
        inside = inside_of_graph(graph, args)
        if inside is None:
            return None
        versions = {}
        if self.context.latest_operation > self.context.latest_freeing_backward:  # a graph may have saved them
            versions = {position: safe_version_of(args[position]) for position in inside.trace.written}
        return RunningGraph(inside, versions, self.compiled.functions_applied, next_sequence_number())

    @guarded
    def after_run(self, running: RunningGraph, frame: FrameType, args: tuple[Any, ...], results: Sequence[Any]) -> None:
        has_own_results = running.functions_applied == self.compiled.functions_applied and running.inside.results
        if not running.versions and not has_own_results:
            return
        caller = callers_of_graph(stack_at(frame, self.thread.module_call))
        for position, before in running.versions.items():
            self._log_write(running.inside, caller, position, args[position], before)
        if has_own_results:
            self._note_results(running, caller, args, results)

    def _log_write(self, inside: Inside, caller: Stack, position: int, target: Tensor, before: int) -> None:
        after = safe_version_of(target)
        storage = self.tensors.storage_of_values(target)
        if storage is None or before == after:
            return
        # Such a write may be an update. `compiled_steps.py` has logged a step, and `foreign_updates.py` finds others.
        is_unowned = any(leaf.record is None or not leaf.record.owners for leaf in storage.leaves)
        if is_unowned or (storage.writes and storage.writes[-1].after > before):
            return
        value = inside.trace.written[position]
        step = inside.trace.values[value]
        write = self.writes.new(inside.stack_of(value, caller), step.kind.name, next_serial(), before, after)
        write.through_view = step.writes_through_view
        write.has_plain_form = step.kind.has_plain_form
        self.writes.log(storage, write)

    def _note_results(
        self, running: RunningGraph, caller: Stack, args: tuple[Any, ...], results: Sequence[Any]
    ) -> None:
        """A compiled module's call counts as one operation anyway, so there only a cut in the graph is news."""
        is_in_module = not self.context.sees_operations()
        if is_in_module and not torch.is_grad_enabled():
            return
        sources = [self._provenance_of(each) for each in args]
        provenances = self.compiled.evaluate_without_function(running.inside, caller, sources)
        for tensor, provenance in zip(results, provenances, strict=True):
            if not isinstance(tensor, Tensor) or tensor.requires_grad or not isinstance(provenance, Detached):
                continue
            if is_in_module and not provenance.cuts:
                continue
            own = copy.copy(provenance)
            own.inference_mode = self.thread.inference_mode
            self.tensors.remember(tensor, own)
            self.thread.compiled_node = running.first_node

    def _provenance_of(self, argument: object) -> Provenance | None:
        if not isinstance(argument, Tensor):
            return None
        if self.context.was_any_grad_fetched and not argument.requires_grad:
            return self.gradients.use(argument)
        return self.tensors.provenance(argument)
