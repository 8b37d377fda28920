"""measure=True: one extra backward for each term, which the user's program must not notice."""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import math
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from autograd_probe import events
from autograd_probe.capture import internals
from autograd_probe.capture.forward.writes import fingerprint
from autograd_probe.capture.guard import Part

if TYPE_CHECKING:
    from autograd_probe.capture.backward.runs import Run
    from autograd_probe.capture.updates.steps import Step

MOST_BYTES = 4 * 2**30  # of gradients held at once, for the cosines
_EFFECTS = frozenset({"backward", "grad", "print", "append", "extend", "update", "pop", "write", "distributed", "dist"})
_HOOKS_MUTED = "gradient hooks were muted while measuring, so the norms leave out any change that they make"

TermGradients = dict[int, Tensor]  # by the variable's position


class Measure(Part):
    def measure(self, run: Run) -> None:
        assert run.plan
        if not self.recorder.measuring or run.outer is not None or (run.creates_graph and not run.accumulates):
            return
        result = events.Measured(run.plan.flow, {}, [], self._obstacle(run))
        if not result.obstacle:
            try:
                with self._unnoticed(run):
                    self._measure(run, result)
            except RuntimeError as error:
                result.norms, result.dots = {}, []
                result.obstacle = f"an extra backward failed: {str(error).partition('. ')[0][:80]}"
        self.recorder.emit(result)

    def _obstacle(self, run: Run) -> str:
        assert run.graph and run.plan
        if self.recorder.distributed.models or any(leaf.twin for leaf in run.leaves):
            return "an extra backward in a distributed model could start a collective"
        if internals.dispatch_modes():
            return "a dispatch mode is active, and would see the extra backward"
        for number in run.plan.runs:
            op, function = run.graph.ops[number], internals.function_of(run.graph.nodes[number])
            if op is not None and op.region is not None and op.region.selective:
                return "a selective checkpoint can be run backward only once"
            if op is not None and op.region is not None and op.region.foreign:
                return "saved-tensor hooks would run again, and can't be muted"
            if function is not None and (obstacle := _obstacle_in(function)):
                return obstacle
        return ""

    @contextlib.contextmanager
    def _unnoticed(self, run: Run) -> Iterator[None]:
        assert run.graph
        watchers = [
            found
            for op in dict.fromkeys(run.graph.distinct)
            for ref in op.watchers
            if ref and (found := ref()) is not None
        ]
        tables = [w for w in watchers if isinstance(w, dict)]
        tables += [table for variable in run.graph.variables if (table := internals.hook_table(variable))]
        retained = [(tensor, tensor.grad) for tensor in watchers if isinstance(tensor, Tensor)]
        if any(tables):
            self.recorder.emit(events.Limit(_HOOKS_MUTED))
        reruns = any(op.region is not None or op.stack is None for op in run.graph.distinct)
        modules = [known.module() for known in self.recorder.names.modules.values()] if reruns else []
        devices = list({variable.device for variable in run.graph.variables if variable.is_cuda})
        with (
            self.recorder.paused(),
            internals.emptied(tables),
            internals.modules_restored([module for module in modules if module is not None]),
            torch.random.fork_rng(devices),
            warnings.catch_warnings(action="ignore") if torch.is_anomaly_enabled() else contextlib.nullcontext(),
        ):
            try:
                for tensor, _ in retained:
                    tensor.grad = None
                yield
            finally:
                for tensor, grad in retained:
                    tensor.grad = grad

    def _measure(self, run: Run, result: events.Measured) -> None:
        assert run.graph and run.plan
        graph, plan = run.graph, run.plan
        reach: dict[events.Term, list[int]] = {term: [] for term in plan.finest}
        for position, shares in enumerate(plan.groups):
            for term in (term for share in shares for term in share.terms):
                reach[term].append(position)
        size = sum(graph.variables[position].nbytes for positions in reach.values() for position in positions)
        held: dict[events.Term, TermGradients] = {}
        for number, root in enumerate(plan.flow.roots):
            scale = _scaler_factor(run, graph.roots[number])
            for term in (term for term in root.family() if reach.get(term)):
                held[term] = _gradients(run, number, term, reach[term], scale)
                if size > MOST_BYTES:
                    _add_products(run, result, {term: held.pop(term)}, [term])
        if size > MOST_BYTES:
            self.recorder.emit(
                events.Limit(f"cosines need more than {MOST_BYTES >> 30} GiB, so only norms were measured")
            )
        else:
            _add_products(run, result, held, [term for root in plan.flow.roots for term in root.family()])

    # Steps that change nothing

    def before_step(self, tensors: list[Tensor]) -> list[object]:
        if not self.recorder.measuring:
            return []
        return [
            fingerprint(stored, tensor) if stored else None
            for tensor in tensors
            for stored in [self.tensors.find(tensor)]
        ]

    def after_step(self, step: Step, record: events.Optimizer) -> None:
        if isinstance(step.optimizer, torch.optim.LBFGS):  # a line search may well end where it began
            return
        if not step.fingerprints or any(not group.get("lr", 1) for group in step.optimizer.param_groups):
            return
        after = self.before_step(step.moving)
        same = [
            (leaf.record, tensor)
            for leaf, tensor, old, new in zip(step.leaves, step.moving, step.fingerprints, after, strict=True)
            if leaf.record and old is not None and old == new and tensor.grad is not None and _is_nonzero(tensor.grad)
        ]
        if len(same) < len(step.moving):  # in full precision, that is a gradient that is only rounding noise
            same = [(parameter, tensor) for parameter, tensor in same if tensor.element_size() < 4]
        dtype = str(same[0][1].dtype).removeprefix("torch.") if same else ""
        self.recorder.emit(events.UnchangedWeights(record, step.stack, [parameter for parameter, _ in same], dtype))


def _gradients(run: Run, root: int, term: events.Term, positions: list[int], scale: float) -> TermGradients:
    """The whole loss is run backward with the ways into all other terms shut, so that weights apply as they do."""
    assert run.graph and run.plan
    graph, bit = run.graph, 1 << run.plan.finest.index(term)
    hooks = []
    try:
        for number, gates in run.plan.gates.items():
            shut = {
                n
                for n, (node, _) in enumerate(graph.nodes[number].next_functions)
                if not gates.get(graph.index.get(node, -1), bit) & bit
            }
            hooks.append(graph.nodes[number].register_hook(functools.partial(_shut, shut)))
        wanted = [graph.variables[position] for position in positions]
        found = torch.autograd.grad(
            [run.outputs[root]], wanted, [run.seeds[root]], retain_graph=True, allow_unused=True
        )
    finally:
        for hook in hooks:
            hook.remove()
    pairs = zip(positions, wanted, found, strict=True)
    return {
        at: torch.zeros_like(like) if grad is None else grad if scale == 1 else grad / scale for at, like, grad in pairs
    }


def _shut(positions: set[int], results: tuple[Tensor | None, ...], _: object) -> tuple[Tensor | None, ...]:
    return tuple(None if position in positions else result for position, result in enumerate(results))


def _add_products(
    run: Run, result: events.Measured, held: dict[events.Term, TermGradients], terms: list[events.Term]
) -> None:
    """The norm of a sum of terms follows from the dot products of its parts."""
    finest = {term: [part for part in term.family() if part in held] for term in terms}
    dots: dict[tuple[events.Term, events.Term], dict[events.Parameter, float]] = {}
    for position, leaf in enumerate(run.leaves):
        present = {term: _flat(grads[position]) for term, grads in held.items() if position in grads}
        if not present or leaf.record is None:
            continue
        table = {(a, b): float(present[a] @ present[b]) for i, a in enumerate(present) for b in list(present)[i:]}
        for (one, other), dot in table.items():
            if one is not other:
                dots.setdefault((one, other), {})[leaf.record] = dot
        for term, parts in finest.items():
            if mine := [part for part in parts if part in present]:
                square = sum(table.get((a, b), table.get((b, a), 0.0)) for a in mine for b in mine)
                result.norms.setdefault(term, {})[leaf.record] = (
                    math.sqrt(max(square, 0.0)) if square == square else square
                )
    result.dots += [(one, other, products) for (one, other), products in dots.items()]


def _flat(grad: Tensor) -> Tensor:
    dense = grad.to_dense() if grad.is_sparse else grad
    flat = (torch.view_as_real(dense.resolve_conj()) if dense.is_complex() else dense).detach().reshape(-1)
    return flat.double() if len(flat) <= 4096 and flat.is_cpu else flat if flat.element_size() >= 4 else flat.float()


def _scaler_factor(run: Run, root: int) -> float:
    assert run.graph
    number = root
    for _ in range(4):
        op, children = run.graph.ops[number], run.graph.children[number]
        if op is not None and op.is_scaling:
            return float(internals.unpack(run.graph.nodes[number], "other")[0])
        if len(children) != 1:
            break
        number = children[0]
    return 1.0


def _obstacle_in(function: Any) -> str:
    known = {
        "CheckpointFunction": "a reentrant checkpoint can't be run by autograd.grad; pass use_reentrant=False",
        "CompiledFunction": "a compiled region can be run backward only once",
        "BackwardHookFunction": "a module's backward hook would fire again, and can't be muted",
    }
    if function.__name__ in known:
        return known[function.__name__]
    code = getattr(inspect.unwrap(function.backward), "__code__", None)
    stores = ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF", "DELETE_ATTR")
    if (
        code is None
        or any(instruction.opname in stores for instruction in dis.get_instructions(code))
        or any(name in _EFFECTS or (name.endswith("_") and not name.endswith("__")) for name in code.co_names)
    ):
        return f"{function.__name__}.backward may have side effects, or run only once"
    return ""


def _is_nonzero(grad: Tensor) -> bool:
    return not grad.is_sparse and bool(grad.any())
