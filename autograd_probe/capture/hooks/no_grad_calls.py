"""Skips the operations of a module that is called over and over under `no_grad`, as in generation or a rollout.

While no graph is alive, such a call can spoil nothing. All that the probe needs of it is the provenance of the tensors
that outlive it. So the first calls of each form are recorded in full, and if they leave the same behind, later ones run
without the mode and get that provenance. A module that keeps a tensor for itself, or writes to one that it did not
make, is always recorded.
"""

from __future__ import annotations

import weakref
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, is_inference_mode_enabled, nn

from autograd_probe.capture.internals.compilers import compile_context, jit_tracing_state, transform_level
from autograd_probe.capture.internals.modes import insert_mode, remove_mode
from autograd_probe.capture.naming.trees import parameters_of
from autograd_probe.capture.state.arguments import is_differentiable
from autograd_probe.capture.state.op import Op
from autograd_probe.capture.state.part import Part, guarded
from autograd_probe.capture.state.provenance import CutPoint, Detached, StorageRecord
from autograd_probe.capture.state.reachable import reachable_tensors
from autograd_probe.capture.tracking.kept_tensors import Keepers

GAPS = (0, 16, 64, 256)  # the calls of a form that are skipped after each recorded one; the last goes on for ever
MOST_FORMS = 32  # of one module's calls from one line
MOST_LINES = 4096
_CHOICES = frozenset({str, bool, int, type(None)})  # an argument of these types may choose what the module does


@dataclass(eq=False)
class _Outcome:
    """What a call left among the tensors that its arguments and its result reach."""

    count: int
    made: dict[int, Detached]  # by position

    def equals(self, other: _Outcome) -> bool:
        if (self.count, self.made.keys()) != (other.count, other.made.keys()):
            return False
        return all(vars(made) == vars(other.made[position]) for position, made in self.made.items())


@dataclass(eq=False)
class _Form:
    outcome: _Outcome | None = None
    calls: int = 0
    recorded: int = 0  # of those calls
    next_recorded: int = 0
    varies: bool = False  # its calls have left different things behind, as those of a mixture of experts do


@dataclass(eq=False)
class _Line:
    """The calls of one module from one line."""

    module: weakref.ref[nn.Module]
    state: object  # that of the program in which its forms hold
    forms: dict[object, _Form]
    is_irregular: bool = False
    keepers: Keepers | None = None  # from the first call that is skipped


@dataclass(eq=False)
class NoGradCall:
    line: _Line
    form: _Form
    arguments: tuple[object, ...]
    is_skipped: bool = False
    depth: int | None = None  # from which the mode was taken
    contents: list[int] = field(default_factory=list)  # of the line's keepers, before a skipped call
    counts: tuple[int, ...] = ()  # of what must not happen in a recorded call
    given: frozenset[StorageRecord | None] = frozenset()  # the storages of its arguments
    is_over: bool = False


class NoGradCalls(Part):
    def setup(self) -> None:
        self._lines: dict[object, _Line] = {}
        self._live_start: weakref.ref[Op] | None = None  # where the latest search found a graph that is alive
        self._searched_at = 0  # the latest operation, at a search that found none

    @guarded
    def find(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> NoGradCall | None:
        """Return the call if it can be skipped or learned from. `Modules` has entered it, and `begin` comes next."""
        if self.tensors.touched is not None or not self._is_plain_moment() or self._has_live_graph():
            return None
        line = self._line_of(module)
        key = None if line.is_irregular else self._key_of(module, args, kwargs)
        if key is None:
            return None
        form = line.forms.get(key)
        if form is None:
            line.is_irregular = len(line.forms) >= MOST_FORMS
            form = line.forms[key] = _Form()
        if form.varies:
            return None
        return NoGradCall(line, form, (args, kwargs), is_skipped=form.calls < form.next_recorded)

    @guarded
    def begin(self, call: NoGradCall, module: nn.Module) -> None:
        call.form.calls += 1
        if call.is_skipped:
            call.line.keepers = call.line.keepers or Keepers(module)
            call.contents = call.line.keepers.contents()
            self.thread.is_paused = True
            call.depth = remove_mode(self.context.mode)
            return
        call.counts = self._counts()
        call.given = frozenset(map(self.tensors.storage, reachable_tensors(call.arguments) or ()))
        self.tensors.touched = set()

    @guarded
    def end(self, call: NoGradCall, result: object, has_failed: bool) -> None:
        """This is called a second time if an interrupt cuts the first short."""
        if call.is_over:
            return
        touched = self.tensors.touched
        if call.is_skipped:
            self.thread.is_paused = False
            insert_mode(self.context.mode, call.depth)
        else:
            self.tensors.touched = None
        call.is_over = True
        tensors = None if has_failed else reachable_tensors(result, call.arguments)
        if tensors is None:
            call.line.is_irregular |= not has_failed
        elif call.is_skipped:
            self._repeat(call.form, tensors)
            self._note_kept(call)
        else:
            self._learn(call, tensors, touched or set())

    # When a call may be skipped

    def _is_plain_moment(self) -> bool:
        """A tensor from inference mode needs its own line for the error that it may cause."""
        context = self.context
        if context.is_deep or context.backwards or self.thread.region or is_inference_mode_enabled():
            return False
        return context.sees_operations() and not (transform_level() or jit_tracing_state() or compile_context())

    def _has_live_graph(self) -> bool:
        """Whether a graph lives that no backward has freed. Any write might spoil that, and then needs its line."""
        context = self.context
        if context.latest_operation > context.latest_freeing_backward:
            return True
        if context.latest_operation == self._searched_at:
            return False
        if self._live_start is None or not _is_live(self._live_start):
            starts = (start for some in (context.graph_starts, *context.earlier_graph_starts) for start in some)
            self._live_start = next(filter(_is_live, starts), None)
        if self._live_start is None:
            self._searched_at = context.latest_operation
        return self._live_start is not None

    def _line_of(self, module: nn.Module) -> _Line:
        place = id(module), self.thread.module_call
        state = self.context.freezes, self.tensors.parameter_count
        line = self._lines.get(place)
        if line is None or line.module() is not module:
            if len(self._lines) >= MOST_LINES:
                self._lines.clear()
            line = self._lines[place] = _Line(weakref.ref(module), state, {})
        elif line.state != state:
            line.state, line.forms = state, {}
        return line

    def _key_of(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        """Return all about the call that the provenance of its results is known to depend on."""
        given = (*args, *kwargs.values())
        tensors = reachable_tensors(*given)
        if tensors is None:
            return None
        key: list[object] = [module.training, self.thread.grad_off, *kwargs]
        key += [value if type(value) in _CHOICES else type(value) for value in given]
        for tensor in tensors:
            storage = self.tensors.known_storage(tensor)
            source = self.tensors.provenance(tensor)
            if (storage is not None and storage.gradients) or (source is not None and source.gradients):
                return None
            key.append(tensor.dtype)
            if source is not None:
                key += source.has_history, source.leaf_mask, source.frozen_mask, source.cuts
        return tuple(key)

    # What a call leaves behind

    def _counts(self) -> tuple[int, ...]:
        context = self.context
        return context.latest_operation, context.special_calls, context.events_besides_forwards

    def _learn(self, call: NoGradCall, tensors: list[Tensor], touched: set[StorageRecord]) -> None:
        storages = list(map(self.tensors.known_storage, tensors))
        outliving = {storage for storage in touched if storage() is not None}
        has_written = any(storage.writes for storage in outliving & call.given)
        is_kept_elsewhere = not outliving.issubset(storages)
        if has_written or is_kept_elsewhere or call.counts != self._counts():
            call.line.is_irregular = True
            return
        outcome = _Outcome(len(tensors), {})
        for position, (tensor, storage) in enumerate(zip(tensors, storages, strict=True)):
            made = self.tensors.detached(tensor) if storage in outliving else None
            if made is not None:
                outcome.made[position] = made
                call.line.is_irregular |= bool(made.gradients or made.alias_of or made.has_own_version)
        earlier = call.form.outcome
        call.form.varies = earlier is not None and not earlier.equals(outcome)
        call.form.outcome = outcome
        call.form.next_recorded = call.form.calls + _gap_after(call.form.recorded)
        call.form.recorded += 1

    def _repeat(self, form: _Form, tensors: list[Tensor]) -> None:
        assert form.outcome is not None
        if len(tensors) != form.outcome.count:  # it has done something new, and nothing is known of these results
            form.varies = True
            return
        for position, made in form.outcome.made.items():
            if not tensors[position].requires_grad:
                self.tensors.remember(tensors[position], made)

    def _note_kept(self, call: NoGradCall) -> None:
        """A cache may be filled by a branch that no recorded call took. It counts as made by the call as a whole."""
        assert call.line.keepers is not None
        for module, tensor in call.line.keepers.kept_since(call.contents):
            call.line.is_irregular = True
            if tensor.requires_grad or not is_differentiable(tensor) or self.tensors.detached(tensor) is not None:
                continue
            made = Detached()
            made.stack = self.thread.module_call
            made.combine(self.tensors.provenances(parameter for _, parameter in parameters_of(module)))
            if made.leaf_mask:
                kind, switch = self.thread.grad_off[-1] if self.thread.grad_off else ("grad-mode", None)
                name = type(module).__name__
                made.cuts = (CutPoint(kind, switch, name, made.leaf_mask, made.nearest_parameter, made.stack),)
            self.tensors.remember(tensor, made)


def _gap_after(recorded: int) -> int:
    """Return how many calls to skip after one that was recorded, as so many were before it."""
    return GAPS[min(recorded, len(GAPS) - 1)]


def _is_live(start: weakref.ref[Op]) -> bool:
    op = start()
    return op is not None and op.backwards.freed is None
