"""Torch has raised: read the graph for the cause, and add the explanation to the exception."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.checkpoint import CheckpointError

from autograd_probe import events
from autograd_probe.capture.backward.broken_graph import BrokenGraph
from autograd_probe.capture.backward.runs import node_of
from autograd_probe.capture.guard import Part
from autograd_probe.capture.internals import grad_fn_of
from autograd_probe.capture.naming import variables
from autograd_probe.capture.records import OP, Op, Region, Taint, Trace, combine
from autograd_probe.capture.tensors import shape_of
from autograd_probe.source.holders import ranked_holders
from autograd_probe.source.lines import Origin, Stack
from autograd_probe.source.rewrites import mentions

if TYPE_CHECKING:
    from autograd_probe.capture.backward.runs import Run
    from autograd_probe.capture.forward.operations import Call


class Postmortem(Part):
    def explain_backward(self, run: Run, error: Exception) -> None:
        if self.recorder.has_explained(error):
            return
        message = str(error).partition("\nException raised from")[0]
        failure: events.Failure | None = None
        if "does not require grad" in message:
            failure = self._no_history(run, is_input="differentiated Tensor" in message)
        elif "marked as ready twice" in message or "mark a variable ready only once" in message:
            failure = self.recorder.distributed.marked_twice(run.stack)
        elif not (run.mark or self.recorder.backward.read_graph(run)):
            return
        elif "modified by an inplace operation" in message:
            failure = BrokenGraph(self.recorder, run).spoiled(message)
        elif "backward through the graph a second time" in message:
            failure = BrokenGraph(self.recorder, run).freed()
        elif re.search("(appears to|to) not have been used in the graph", message):
            failure = self._unused_input(run)
        elif isinstance(error, CheckpointError) and re.search("different (metadata|number)|save more tensors", message):
            failure = _mismatch(run)
        if failure is not None:
            failure.interrupted = run.mark.event if run.mark else None
            self.recorder.explain(error, failure)

    def explain_operation(self, call: Call, error: RuntimeError) -> None:
        if "Inference tensors cannot be saved for backward" not in str(error) or self.recorder.has_explained(error):
            return
        module = self.thread.path
        failure = events.InferenceTensor(
            call.stack, events.Operation(call.stack, call.kind.name, module), "", (), None, None
        )
        for tensor in [tensor for tensor in call.inputs if tensor.is_inference()][:1]:
            stored = self.tensors.find(tensor)
            leaf = self.tensors.known_leaf(tensor)
            saved = self.recorder.saved.described(None, stored, shape_of(tensor), 0)
            self.recorder.saved.add_name(saved, stored)
            failure.name, failure.shape = leaf.record.name if leaf and leaf.record else saved.name, saved.shape
            if stored is not None and stored.trace is not None:
                failure.created, failure.mode = stored.trace.stack, stored.trace.inference
        self.recorder.explain(error, failure)

    def _no_history(self, run: Run, is_input: bool) -> events.NoHistory | None:
        suspects = [
            t for t in (run.inputs if is_input else run.outputs) if isinstance(t, Tensor) and not t.requires_grad
        ]
        if not suspects:
            return None
        trace = self.tensors.trace(suspects[0]) or Trace()
        self.recorder.parameters.name_all_in(trace.fed | trace.frozen)
        cuts = [] if is_input and not trace.cuts else self._ranked(trace.cuts) or list(self._other_causes(trace))
        return events.NoHistory(run.stack, self._name(suspects[0], trace, run.stack), cuts, is_input)

    def _ranked(self, taints: tuple[Taint, ...] | list[Taint]) -> list[events.Cut]:
        """A cut from something that an optimizer trains comes first; one that is usually meant comes last."""
        for variable in variables.search(Origin.USER):
            if issubclass(type(variable.value), Optimizer):
                self.recorder.optimizers.describe(variable.value)
        cuts = [self.recorder.cuts.described(taint) for taint in taints]
        return sorted(cuts, key=lambda cut: (not any(p.owners for p in cut.sources), cut.kind in ("grad-mode", "copy")))

    def _other_causes(self, trace: Trace) -> Iterator[events.Cut]:
        if trace.gradients:
            yield events.Cut("gradient", next(iter(trace.gradients)).stack, "backward")
        elif trace.frozen:
            leaves = self.tensors.leaves_in(trace.frozen)
            owned = [leaf for leaf in leaves if leaf.record and leaf.record.owners]
            stacks = [leaf.frozen_at for leaf in owned or leaves if leaf.frozen_at]
            sources = self.recorder.parameters.in_mask(trace.frozen)
            yield events.Cut("frozen", stacks[-1] if stacks else None, "requires_grad", sources)
        elif trace.constant:
            yield events.Cut("constant", trace.constant, "tensor")

    def _name(self, tensor: Tensor, trace: Trace | None, call: Stack) -> str:
        leaf = self.tensors.known_leaf(tensor)
        if leaf is not None and leaf.record is not None and leaf.record.module is not None:
            return leaf.record.name
        held = ranked_holders(trace.stack) if trace and trace.stack else []
        names = variables.names_of(tensor) or [holder.name for holder in held]
        return next(iter([name for name in names if call.user and mentions(call.user, name)] or names), "")

    def _unused_input(self, run: Run) -> events.UnusedInput | None:
        assert run.graph and run.mark
        unused = [t for t in run.inputs if isinstance(t, Tensor) and node_of(t) not in run.graph.index]
        if not unused:
            return None
        output, wanted = Trace(), Trace()
        combine(output, self.tensors.traces(t for t in run.outputs if isinstance(t, Tensor)))
        combine(wanted, self.tensors.traces(unused))
        parameters = self.recorder.parameters.of([t for t in unused if self.tensors.known_leaf(t) and t.is_leaf])
        parameters = [parameter for parameter in parameters if not parameter.is_input]
        made: Op | None = grad_fn_of(unused[0]).metadata.get(OP) if grad_fn_of(unused[0]) else None
        taints = [
            taint for taint in output.cuts if taint.fed & wanted.fed and (not made or made.stack in taint.related)
        ]
        if not taints and not made:  # the input is itself a copy of what the output came from
            taints = [taint for taint in wanted.cuts if taint.fed & output.fed]
        derived = made.described() if made and not taints and made.fed & output.fed else None
        if made and not taints and not derived:
            taints = [taint for taint in output.cuts if taint.fed & wanted.fed]
        names = [self._name(tensor, self.tensors.trace(tensor), run.stack) for tensor in unused[:3]]
        seen = all(op is not None and op.stack is not None for op in map(run.graph.ops.__getitem__, run.graph.roots))
        return events.UnusedInput(run.stack, run.mark.event, names, parameters, self._ranked(taints), derived, seen)


def _mismatch(run: Run) -> events.CheckpointMismatch:
    """Compare what the recomputation saved with what the same checkpoint saved in the forward."""
    assert run.graph
    again = run.recomputed.saves if run.recomputed else []
    regions: dict[Region, None] = {op.region: None for op in run.graph.ops if op and op.region and op.region.saves}

    def start(saves: list[tuple[events.Operation, object, str]]) -> object:
        return saves[0][0].module, saves[0][0].stack.levels[-1:]

    alike = [region for region in regions if again and start(region.saves) == start(again)]  # type: ignore[arg-type]
    for region in sorted(alike or (regions if len(regions) == 1 else ()), key=lambda region: -region.serial):
        for (first, old, old_type), (second, new, new_type) in zip(region.saves, again, strict=False):
            if (old.shape, old_type) != (new.shape, new_type) or first.name != second.name:
                before, after = f"{old_type} {list(old.shape)}", f"{new_type} {list(new.shape)}"
                if before == after:
                    after += f" for {second.name}"
                return events.CheckpointMismatch(run.stack, first, second, before, after)
        if len(region.saves) != len(again):
            extra = region.saves[len(again) :] or again[len(region.saves) :]
            counts = f"{len(region.saves)} tensors", f"{len(again)} tensors"
            return events.CheckpointMismatch(run.stack, extra[0][0], None, *counts)
    return events.CheckpointMismatch(run.stack, None, None, "", "")
