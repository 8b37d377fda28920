"""With measure=True, runs one extra backward for each term, which the user's program must not notice."""

from __future__ import annotations

import contextlib
import dis
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from autograd_probe import events
from autograd_probe.capture.checks.check import Check
from autograd_probe.capture.checks.term_gradients import measure_terms
from autograd_probe.capture.internals import derivatives
from autograd_probe.capture.internals.compiled_functions import is_compiled_autograd_on
from autograd_probe.capture.internals.devices import is_capturing
from autograd_probe.capture.internals.modes import dispatch_mode_count
from autograd_probe.capture.internals.modules import modules_restored
from autograd_probe.capture.internals.nodes import function_of
from autograd_probe.capture.internals.tensors import hook_table, unprofiled
from autograd_probe.capture.naming.names import Names
from autograd_probe.capture.state.graph import Graph
from autograd_probe.capture.state.running import RunningBackward
from autograd_probe.interrupts import let_interrupt_pass
from autograd_probe.source.quiet import warnings_ignored

_HOOKS_MUTED = events.Limit(
    "gradient hooks were muted while measuring, so the norms leave out any change that they make"
)
_PASSED_ON = events.Limit("norms were not measured beyond a gradient that is passed to backward()")
_OBSTACLES = {
    derivatives.REENTRANT_CHECKPOINT: "a reentrant checkpoint can't be run by autograd.grad; pass use_reentrant=False",
    derivatives.COMPILED_REGION: "a compiled region can be run backward only once",
    derivatives.MODULE_BACKWARD_HOOK: "a module's backward hook would fire again, and can't be muted",
}
# Signs in the bytecode of a custom Function's backward that it does more than compute
_NAMES_WITH_EFFECTS = frozenset("backward grad print append extend update pop write distributed dist".split())
_STORES = frozenset({"STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF", "DELETE_ATTR"})


class Measure(Check):
    names: Names

    def before_backward(self, backward: RunningBackward) -> None:
        if not self.context.is_measuring or backward.outer is not None:
            return
        if backward.arguments.create_graph and not backward.arguments.accumulate_grad:  # it is a part of the forward
            return
        result = events.Measured(backward.plan.flow, {}, [], self._obstacle(backward))
        if not result.obstacle:
            try:
                with self._unnoticed(backward.graph):
                    measure_terms(backward, result, self.context.emit)
            except RuntimeError as error:
                let_interrupt_pass(error)
                first_sentence = str(error).partition(". ")[0]
                result = events.Measured(result.flow, {}, [], f"an extra backward failed: {first_sentence[:80]}")
        backward.measured = result
        self.context.emit(result)

    def _obstacle(self, backward: RunningBackward) -> str:
        """Return why an extra backward over this graph could be noticed, if it could."""
        if self.names.ddp_models or any(leaf.is_unsharded for leaf in backward.leaves):
            return "an extra backward in a distributed model could start a collective"
        if backward.event.begun_at is not None:
            self.context.emit(_PASSED_ON)
            return "its terms can't be told apart in a gradient that is passed to backward()"
        if is_compiled_autograd_on():
            return "compiled autograd would compile an extra backward"
        if is_capturing():
            return "an extra backward would become a part of the CUDA graph that is being captured"
        if dispatch_mode_count():
            return "a dispatch mode is active, and would see the extra backward"
        graph = backward.graph
        for number in backward.plan.executed:
            op = graph.ops[number]
            region = op.saves.region if op else None
            if region is not None and region.is_selective:
                return "a selective checkpoint can be run backward only once"
            if region is not None and region.is_foreign:
                return "saved-tensor hooks would run again, and can't be muted"
            function = function_of(graph.nodes[number])
            if function is None:
                continue
            if graph.name_of(number) in _OBSTACLES:
                return _OBSTACLES[graph.name_of(number)]
            if _may_have_effects(function):
                return f"{function.__name__}.backward may have side effects, or run only once"
        return ""

    @contextlib.contextmanager
    def _unnoticed(self, graph: Graph) -> Iterator[None]:
        """Mute gradient hooks, and afterwards restore all that an extra backward, or a recomputation in it, changes."""
        observers = [ref() for op in dict.fromkeys(graph.distinct_ops) for ref in op.observers if ref is not None]
        retaining = [observer for observer in observers if isinstance(observer, Tensor)]
        hook_tables = [observer for observer in observers if isinstance(observer, dict)]
        hook_tables += filter(None, map(hook_table, graph.variables))
        if any(hook_tables):
            self.context.emit(_HOOKS_MUTED)
        may_run_forward_again = any(op.saves.region is not None or op.stack is None for op in graph.distinct_ops)
        devices = list({variable.device for variable in graph.variables if variable.is_cuda})
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.context.paused())
            stack.enter_context(unprofiled())
            stack.enter_context(_emptied(hook_tables))
            if may_run_forward_again:
                stack.enter_context(modules_restored([module for module, _ in self.names.live_modules()]))
            stack.enter_context(torch.random.fork_rng(devices))
            if torch.is_anomaly_enabled():
                stack.enter_context(warnings_ignored())
            stack.enter_context(_without_grads(retaining))
            yield


@contextlib.contextmanager
def _emptied(tables: list[dict[Any, Any]]) -> Iterator[None]:
    contents = [dict(table) for table in tables]
    try:
        for table in tables:
            table.clear()
        yield
    finally:
        for table, entries in zip(tables, contents, strict=True):
            table.update(entries)


@contextlib.contextmanager
def _without_grads(tensors: list[Tensor]) -> Iterator[None]:
    grads = [tensor.grad for tensor in tensors]
    try:
        for tensor in tensors:
            tensor.grad = None
        yield
    finally:
        for tensor, grad in zip(tensors, grads, strict=True):
            tensor.grad = grad


def _may_have_effects(function: Any) -> bool:
    code = getattr(inspect.unwrap(function.backward), "__code__", None)
    if code is None or not _NAMES_WITH_EFFECTS.isdisjoint(code.co_names):
        return True
    calls_inplace_method = any(name.endswith("_") and not name.endswith("__") for name in code.co_names)
    return calls_inplace_method or any(instruction.opname in _STORES for instruction in dis.get_instructions(code))
