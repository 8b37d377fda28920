"""Explains torch's error that a variable needed for gradient computation was modified by an inplace operation."""

from __future__ import annotations

from autograd_probe import events
from autograd_probe.analysis import error_paths
from autograd_probe.analysis.inplace_repairs import (
    repair_for_layer,
    repairs_for_step,
    repairs_for_write,
    repairs_in_forward,
)
from autograd_probe.analysis.repairs import Advice
from autograd_probe.analysis.rule import Rule
from autograd_probe.analysis.shared_forward import COMPILED_GRAPH
from autograd_probe.analysis.sites import called_from, operation_site, present, site, stack_of, where
from autograd_probe.analysis.timeline import Action, Mark
from autograd_probe.analysis.wording import call_of, listed, operation_name, saved_name
from autograd_probe.report_data import Finding
from autograd_probe.source import write_targets
from autograd_probe.source.lines import TorchPart
from autograd_probe.source.syntax import text_at

# Code that is longer than this is not quoted in the headline.
_LONGEST_TARGET = 30
_LONGEST_EXPRESSION = 36


class InplaceModified(Rule):
    code = "inplace-modified"

    def explain_spoiled(self, failure: events.Spoiled) -> Finding:
        saved, write = failure.saved, failure.write
        name = _tensor_name(saved, write)
        saved_label = f"saved {name} {list(saved.shape)} at version {saved.version}"
        if write is None:
            writer = "a write that the probe did not see"
            write_site = cause = None
            repairs: list[Advice] = [_how_to_see_write(failure)]
        else:
            writer = self._writer(write)
            write_site = site(write.stack, "write", _write_label(failure, write), write.module)
            cause = error_paths.Cause("write", writer, f"version {saved.version} → {saved.version + 1}", write_site)
            repairs = self._repairs(failure, write, name)
        finding = self.finding(
            "error",
            f"{writer} changed {name}, which {call_of(failure.backward)} still needed",
            sites=present(
                operation_site(saved.operation, "saved", saved_label),
                write_site,
                site(failure.stack, "raised", _raised_label(failure)),
            ),
            losses=[term.name for term in failure.terms],
            help=repairs,
            path=error_paths.path(failure.backward, failure.route, "saved", saved_label, cause),
        )
        if write is None:
            finding.grade = "unknown"
        if saved.parameter:
            finding.parameters = [saved.parameter.name]
        if saved.node == COMPILED_GRAPH and saved.operation and saved.operation.name != COMPILED_GRAPH:
            finding.notes = [
                "the compiled backward keeps it to recompute values from it, or for another of its results"
            ]
        elif saved.node == COMPILED_GRAPH:
            finding.notes = ["it was saved inside a compiled region; run once with TORCHDYNAMO_DISABLE=1 for the line"]
        elif saved.operation is None:
            by_node = f" by {saved.node}" if saved.node else ""
            finding.notes = [
                f"the tensor, {list(saved.shape)}, was saved{by_node} before the block, or in code that it can't see"
            ]
            if write:
                finding.help.append("widen the block to include the forward, to see the line that saved it")
        self.program.timeline.mark(_marks(failure, name))
        return finding

    def explain_spoiled_in_compile(self, failure: events.SpoiledInCompile) -> Finding:
        saved, write = failure.saved, failure.write
        name = _tensor_name(saved, write)
        repairs: list[Advice] = [f"build {write.module} with inplace=False"]
        if not write.module:
            repairs = repairs_in_forward(saved, write, name)
        writer = f"{write.module} (inplace=True)" if write.module else self._writer(write)
        return self.finding(
            "error",
            f"{writer} changed {name}, which the backward of the compiled graph would need",
            sites=present(
                operation_site(saved.operation, "saved", f"saved {name} {list(saved.shape)}"),
                site(write.stack, "write", _how_changed(write)),
                site(failure.stack, "raised", "compiles the forward and its backward together"),
            ),
            help=repairs,
        )

    def _writer(self, write: events.Write) -> str:
        if write.optimizer is not None:
            return self.program.step_of(write.optimizer)
        if write.operation == "broadcast":
            return "DistributedDataParallel's broadcast of buffers"
        if _is_module_option(write):
            return f"{write.module} (inplace=True)"
        text = text_at(write.stack.innermost, 200)
        if write.operation == "__setitem__" and 0 < len(text) <= _LONGEST_TARGET:
            return f"the assignment to {text}"
        if 0 < len(text) <= _LONGEST_EXPRESSION:
            return f"`{text}`"
        return f"{operation_name(write.operation)} on {where(write.stack)}"

    def _repairs(self, failure: events.Spoiled, write: events.Write, name: str) -> list[Advice]:
        if write.optimizer is not None:
            return repairs_for_step(self.program, failure, write)
        if write.operation == "broadcast":
            return ["build DistributedDataParallel with broadcast_buffers=False, or join the batches into one forward"]
        if _is_module_option(write):
            return [repair_for_layer(self.program, write)]
        return repairs_for_write(failure.saved, write, failure.backward, name)


def _tensor_name(saved: events.Saved, write: events.Write | None) -> str:
    """Name the saved tensor. If it has no name of its own, the line that wrote to it may have one."""
    if write is None or saved.name or saved.parameter or saved.is_buffer or write.through_view:
        return saved_name(saved)
    if write.stack.passes(TorchPart.NN):
        return saved_name(saved)  # the user's line only calls the layer that wrote
    name = write_targets.written_tensor(write.stack.innermost, write.operation)
    if not name:
        return saved_name(saved)
    is_indexed = write.operation == "__setitem__" or saved.node == "CopySlices"
    if is_indexed and not saved.is_result:
        return f"a part of {name}"
    return name


def _how_changed(write: events.Write) -> str:
    return "changed it through a view" if write.through_view else "changed it in place"


def _write_label(failure: events.Spoiled, write: events.Write) -> str:
    label = _how_changed(write)
    if write.optimizer:
        label = f"{write.optimizer.type} {label}"
    if write.thread:
        label += f", in thread {write.thread}"
    elif write.in_backward:
        label += ", during the backward"
    return f"{label}, to version {failure.saved.version + 1}{called_from(write.stack, failure.stack)}"


def _raised_label(failure: events.Spoiled) -> str:
    label = f"needs version {failure.saved.version}"
    if failure.models:
        label = f"runs back through {listed(model.name for model in failure.models)}, and {label}"
    return label + called_from(failure.stack, stack_of(failure.write))


def _how_to_see_write(failure: events.Spoiled) -> str:
    if failure.dropped:
        return "the write is older than the records that are kept; call backward() sooner after the forward to find it"
    return "widen the block to include the forward and all that follows it, and start any threads inside it"


def _marks(failure: events.Spoiled, name: str) -> list[Mark]:
    """The timeline has only calls of modules and steps of optimizers, so any other operation must be added to it."""
    operation, write = failure.saved.operation, failure.write
    marks = [Mark("raised", failure.backward.serial)]
    if operation and operation.module:
        marks.append(Mark("saved", operation.serial))
    elif operation:
        action = Action("forward", operation_name(operation.name), operation.stack)
        marks.append(Mark("saved", operation.serial, action))
    if write and write.optimizer:
        marks.append(Mark("write", write.serial))
    elif write:
        marks.append(Mark("write", write.serial, Action("write", name, write.stack)))
    return marks


def _is_module_option(write: events.Write) -> bool:
    """Tell whether a layer such as nn.ReLU(inplace=True) made the write."""
    return bool(write.module) and write.stack.passes(TorchPart.LAYER_WITH_INPLACE)
