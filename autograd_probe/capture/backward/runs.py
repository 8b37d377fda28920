"""Each call of backward() or grad(): its graph before it runs, and its deposits afterwards."""

from __future__ import annotations

import collections
import weakref
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from autograd_probe import events
from autograd_probe.capture import internals, sites
from autograd_probe.capture.backward.deposits import Arrivals, Deposits, grad_of
from autograd_probe.capture.backward.graph import Graph, behind_passing
from autograd_probe.capture.forward.functions import Kind
from autograd_probe.capture.guard import Part, guarded, in_bulk
from autograd_probe.capture.internals import grad_fn_of
from autograd_probe.capture.nan.origins import Watch
from autograd_probe.capture.plans.planner import Plan, Planner
from autograd_probe.capture.records import OP, Leaf, Mark, Op, Region, Taint, Trace, combine, next_serial
from autograd_probe.source.lines import Stack

MOST_LINES = 256  # whose plans are kept
MOST_FORMS = 64  # for each line, as in a loop over tasks...
MOST_NODES = 30_000  # ...of which all but the latest four must fit in so many nodes


@dataclass(eq=False)
class Run:
    """A backward in progress."""

    stack: Stack
    outputs: tuple[Any, ...]
    seeds: tuple[Tensor | None, ...]
    retains: bool
    creates_graph: bool
    inputs: tuple[Any, ...]
    accumulates: bool
    outer: Run | None
    graph: Graph | None = None
    plan: Plan | None = None
    mark: Mark | None = None
    leaves: list[Leaf] = field(default_factory=list)
    deposits: Deposits | None = None
    first: int = 0
    pushed: bool = False
    restore: tuple[Any, ...] = ()
    watch: Watch | None = None
    hooks: list[Any] = field(default_factory=list)
    deferred: list[object] = field(default_factory=list)  # events, unless torch raises
    recomputed: Region | None = None  # the latest checkpoint to have run again

    def running_node(self) -> int | None:
        """Such as the reentrant checkpoint that has started a backward of its own."""
        return self.graph.index.get(internals.running_node()) if self.graph else None


class Backward(Part):
    def setup(self) -> None:
        self.active: list[Run] = []
        self.latest_freeing = 0
        self.any_watched = False
        self._hooked_before: weakref.WeakKeyDictionary[Plan, bool] = weakref.WeakKeyDictionary()
        self._plans: collections.OrderedDict[object, list[Plan]] = collections.OrderedDict()

    def inherit(self, earlier: Backward) -> None:
        self._plans, self.any_watched = earlier._plans, earlier.any_watched

    @guarded
    def open(self, frame: FrameType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Run | None:
        if internals.transform_level() is not None or internals.compile_context():
            return None
        thread = self.thread
        self.recorder.end_round()
        outputs, seeds, retains, creates_graph, inputs = args[:5]
        # On an accelerator, nodes run on the device's threads, which know nothing of the caller.
        outer = thread.backward or (self.active[-1] if self.active and internals.running_node() else None)
        stack = sites.stack_at(frame, thread.base or (outer and not thread.backward and outer.stack) or None)
        accumulates = bool(kwargs.get("accumulate_grad", args[6] if len(args) > 6 else False))
        run = Run(stack, outputs, seeds, bool(retains), creates_graph, inputs, accumulates, outer)
        run.restore = thread.backward, thread.grad_off
        thread.backward, thread.grad_off = run, ()
        self.active.append(run)
        return run

    @guarded
    def prepare(self, run: Run) -> None:
        if self.recorder.recording:
            self._prepare(run)

    @in_bulk
    def _prepare(self, run: Run) -> None:
        if not self.read_graph(run):
            return
        recorder = self.recorder
        assert run.graph and run.plan and run.mark
        graph, plan, event = run.graph, run.plan, run.mark.event
        if run.accumulates:
            grads = list(map(grad_of, graph.variables))
            if recorder.gradients.holding:
                own = [
                    (leaf.record, grad)
                    for leaf, grad in zip(run.leaves, grads, strict=True)
                    if leaf.record and not leaf.twin
                ]
                recorder.gradients.reconcile([record for record, _ in own], [grad for _, grad in own])
            run.deposits = Deposits(plan, graph.variables, run.leaves, grads)
        event.watched = self._is_watched(graph, plan)
        recorder.emit(event)
        recorder.saved.check(run)
        recorder.measure.measure(run)
        recorder.nan_gradients.watch(run)
        recorder.distributed.note_backward(run)
        mark = run.mark
        ran = graph.distinct if not run.inputs else [op for number in plan.runs if (op := graph.ops[number])]
        for op in ran:
            if run.retains:
                op.retained = op.retained or mark
            else:
                op.freed = op.freed or mark
        if not run.retains:
            self.latest_freeing = event.serial
            for leaf in run.leaves:
                leaf.pending = False
            recorder.retention.note_backward()
        run.first = internals.next_sequence_number()
        run.pushed = internals.insert_mode(recorder.mode)

    def read_graph(self, run: Run) -> bool:
        """False if torch is about to refuse the call."""
        recorder = self.recorder
        roots = [node_of(output) for output in run.outputs]
        targets = [node_of(tensor) for tensor in run.inputs]
        if not roots or any(node is None for node in (*roots, *targets)):
            return False
        if skips := recorder.modules.any_passing:
            roots = [
                behind_passing(node, output.output_nr) or node for node, output in zip(roots, run.outputs, strict=True)
            ]
        graph = run.graph = Graph(roots, skips)
        run.leaves = self.tensors.leaves_of(graph.variables)
        unnamed = [
            variable
            for variable, leaf in zip(graph.variables, run.leaves, strict=True)
            if leaf.record is None and (leaf.is_parameter or run.outer is None)
        ]
        if unnamed:
            recorder.parameters.of(unnamed)
        recorder.names.provisional.clear()
        recorder.optimizers.introduce_new()
        wanted = [graph.index[node] for node in targets if node in graph.index] if targets else None
        plan = run.plan = self._plan(run, graph, wanted)
        outer = run.outer.mark.event if run.outer and run.outer.mark else None
        for seed in run.seeds:
            if seed is not None and outer is None:
                recorder.gradients.used_trace(seed)
        serial = next_serial()
        reading = events.Reading(run.stack if run.accumulates else None, plan.flow, serial)
        if run.accumulates and not outer:
            recorder.gradients.begin_reading(reading)
        event = events.Backward(run.stack, serial, plan.flow, run.accumulates, run.retains, reading, outer=outer)
        run.mark = Mark(event, plan.first_use)
        return True

    def _plan(self, run: Run, graph: Graph, targets: list[int] | None) -> Plan:
        outer = run.outer.plan if run.outer else None
        node = run.outer.running_node() if run.outer else None
        key = (run.stack, outer, node)
        signature = (
            [op.form for op in graph.distinct],
            graph.edges,
            [leaf.record for leaf in run.leaves],
            targets,
            [leaf.cuts for leaf in run.leaves if leaf.cuts],
        )
        plans = self._plans.setdefault(key, [])
        self._plans.move_to_end(key)
        for plan in plans:
            if plan.signature == signature:
                return plan
        if outer is None and run.stack.lacks_source:
            self.recorder.arithmetic.label(None, run.stack)
        planner = Planner(self.recorder, graph, run.leaves, targets)
        if outer is None:
            plan = planner.for_loss(run.stack, run.accumulates)
        else:
            plan = planner.for_nested(outer, node, run.accumulates)
        plan.signature = signature
        plans.insert(0, plan)
        while len(plans) > MOST_FORMS or (len(plans) > 4 and sum(len(kept.masks) for kept in plans) > MOST_NODES):
            plans.pop()
        if len(self._plans) > MOST_LINES:
            self._plans.popitem(last=False)
        return plan

    def _is_watched(self, graph: Graph, plan: Plan) -> bool:
        if self.any_watched:
            return any(op.watchers for op in graph.distinct) or any(map(internals.has_gradient_hooks, graph.variables))
        if plan not in self._hooked_before:  # the block: any later hook sets `any_watched`
            self._hooked_before[plan] = any(map(internals.has_gradient_hooks, graph.variables))
        return self._hooked_before[plan]

    def collect(self, tensors: list[Tensor]) -> None:
        """A hook is about to use these parameters' gradients, in the middle of a backward."""
        for run in self.active:
            self.recorder.nan_gradients.note_change()  # the backward is not over, so nothing has been checked
            if run.deposits is not None:
                self._announce(run, run.deposits.of(tensors))

    def _announce(self, run: Run, arrived: Arrivals) -> None:
        assert run.mark
        for share, records in arrived.items():
            self.recorder.gradients.note_deposit(records)
            for synced, some in self.recorder.distributed.by_synchrony(records):
                self.recorder.emit(events.Deposited(run.mark.event, share, some, synced))

    @guarded
    def close(self, run: Run, results: Any, error: BaseException | None) -> None:
        try:
            if run.pushed:
                internals.remove_mode(self.recorder.mode)
            for hook in run.hooks:
                hook.remove()
        finally:
            self.thread.backward, self.thread.grad_off = run.restore
            self.active.remove(run)
        if self.recorder.recording:
            if run.deposits is not None and run.graph is not None:
                grads = list(map(grad_of, run.graph.variables))
                self._announce(run, run.deposits.remaining(grads, completed=error is None))
                self.recorder.nan_gradients.check_deposits(run, grads)
            for event in run.deferred if error is None else ():
                self.recorder.emit(event)
            if error is None and run.mark and not run.accumulates:
                self._note_results(run, results)
                self.recorder.nan_gradients.check_results(run, results)
        if isinstance(error, Exception):
            self.recorder.postmortem.explain_backward(run, error)

    def _note_results(self, run: Run, results: tuple[Tensor | None, ...]) -> None:
        """What grad() returned."""
        assert run.mark
        sources = self.tensors.traces(t for t in (*run.outputs, *run.seeds) if isinstance(t, Tensor))
        last = internals.next_sequence_number()
        for wanted, result in zip(run.inputs, results, strict=False):
            if result is None:
                continue
            trace = Op() if result.requires_grad else Trace()
            combine(trace, sources)
            trace.stack = run.stack
            if isinstance(wanted, Tensor) and wanted.is_leaf:
                trace.gradients = {run.mark.event.reading: self.tensors.leaf(wanted).fed}
            if not isinstance(trace, Op):
                if not run.creates_graph:
                    trace.cuts = (Taint("grad", run.stack, "grad", trace.fed, trace.last), *trace.cuts[:4])
                self.tensors.remember(result, trace)
            elif grad_fn_of(result) is not None and OP not in grad_fn_of(result).metadata:
                trace.kind, trace.owner = Kind("grad"), self.tensors.owner
                trace.first, trace.last_node, trace.serial = run.first, last, run.mark.event.serial
                trace.form = (run.stack,)
                grad_fn_of(result).metadata[OP] = trace


def node_of(value: Tensor | GradientEdge) -> internals.Node:
    if isinstance(value, GradientEdge):
        return value.node
    if not value.requires_grad:
        return None
    try:
        return grad_fn_of(value) or get_gradient_edge(value).node
    except (AssertionError, AttributeError):  # a view taken under no_grad, or what torch.func.vjp left, has no node
        return None
