"""What happens to `.grad` between backward and step: reads, clears, assignments and updates by hand."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from torch import Tensor

from autograd_probe import events
from autograd_probe.capture import internals
from autograd_probe.capture.forward.writes import Swap, assigns_all
from autograd_probe.capture.guard import Part, guarded
from autograd_probe.capture.naming.trees import tensors_of
from autograd_probe.capture.records import MOST_READINGS, Leaf, Readings, Stored, Trace, merged_gradients
from autograd_probe.source.lines import Stack

if TYPE_CHECKING:
    from autograd_probe.capture.forward.operations import Call

_ZEROING = frozenset({"zero_", "_foreach_zero_"})
_BY_ZERO = frozenset({"fill_", "mul_", "__imul__", "_foreach_mul_"})
_COPYING = frozenset({"copy_", "_foreach_copy_"})
_MANY_READINGS = events.Limit(f"a value computed from gradients is traced to the latest {MOST_READINGS} backwards only")


class Gradients(Part):
    def setup(self) -> None:
        self.reading = events.Reading()
        self.holding: set[events.Parameter] = set()  # the ledger lists something for these
        self.stepped: set[events.Parameter] = set()  # ...which a step has applied
        self._left: dict[events.Parameter, tuple[int, int, Stored | None]] = {}
        self._is_interrupted = self.any_fetched = False
        self._overwritten: dict[events.Parameter, bool] = {}  # whether with an owned parameter's value
        self.updated_by_hand = False  # since the latest backward
        self._read = 0  # the leaves whose gradient has been used since the latest backward

    def begin_reading(self, reading: events.Reading) -> None:
        self.reading, self._read = reading, 0

    def note_deposit(self, records: list[events.Parameter]) -> None:
        self.holding.update(records)
        self._read = 0

    def reconcile(self, records: list[events.Parameter], grads: list[Tensor | None]) -> None:
        """Catch up with what was done to the gradients unseen."""
        if self.holding.isdisjoint(records) or not (self.stepped or self._left or any(g is None for g in grads)):
            return
        gone, changed = [], []
        for record, grad in zip(records, grads, strict=True):
            if record in self.holding:
                if grad is None or (record in self.stepped and _is_zero(grad)):
                    gone.append(record)
                elif (left := self._left.pop(record, None)) and left[:2] != self._stamp(grad)[:2]:
                    changed.append(record)
        self.clear(gone, None)
        self.forget(changed)

    @guarded
    def interrupt(self, in_the_middle: bool) -> None:
        """Recording stops for a while. A probe that has come back once notes what it leaves, to know it again."""
        for known in self.recorder.optimizers.all_known() if self._is_interrupted and not in_the_middle else ():
            for tensor in tensors_of(known.optimizer()):
                leaf = self.tensors.known_leaf(tensor)
                if leaf and leaf.record and leaf.record in self.stepped and tensor.grad is not None:
                    self._left.setdefault(leaf.record, self._stamp(tensor.grad))
        self.forget(list(self.holding if in_the_middle else self.stepped - self._left.keys()))
        self.recorder.clearing.interrupt()
        self._is_interrupted = True

    def _stamp(self, grad: Tensor) -> tuple[int, int, Stored | None]:
        stored = self.tensors.stored(grad)
        return id(stored), internals.safe_version_of(grad), stored

    def forget(self, records: list[events.Parameter]) -> None:
        if records:
            self.stepped.difference_update(records)
            self.recorder.nan_gradients.watches.release(records)
            self.recorder.nan_gradients.note_change()
            self.recorder.emit(events.Forgotten(records))

    def clear(
        self, records: list[events.Parameter], stack: Stack | None, by: events.Module | events.Optimizer | None = None
    ) -> None:
        if records or by:
            self.holding.difference_update(records)
            self.stepped.difference_update(records)
            self.recorder.nan_gradients.watches.release(records)
            for record in records if self._left else ():
                self._left.pop(record, None)
            self.recorder.emit(events.Cleared(records, stack, by))

    # The attribute

    def before_access(self, call: Call) -> None:
        tensor = call.args[0]
        if tensor.is_leaf:
            self.recorder.backward.collect([tensor])
            call.before = None if tensor.grad is None else internals.address_of(tensor.grad)

    def after_access(self, call: Call, result: Any) -> None:
        tensor = call.args[0]
        value = result if call.kind.access == "get" or not tensor.is_leaf else tensor.grad
        if not tensor.is_leaf or (value is None and call.before is None):
            return
        leaf = self.tensors.leaf(tensor)
        if value is None:
            self.release([leaf])
            self.clear(self.recorder.parameters.of([tensor]), call.stack)
            return
        if internals.address_of(value) != call.before:
            self.recorder.parameters.of([tensor], are_trained=True)
            self._assign(leaf, self.used_trace(value), call.stack)
        self._locate(leaf, value)

    def _locate(self, leaf: Leaf, grad: Tensor) -> None:
        stored = self.tensors.stored(grad)
        if stored is not None:
            if stored.gradients is None:
                stored.gradients = {}
            stored.gradients[int(grad.storage_offset())] = leaf, grad.numel()
            leaf.gradient, self.any_fetched = stored, True

    def owners_of(self, tensor: Tensor, stored: Stored) -> list[tuple[Leaf, bool]]:
        """The leaves whose `.grad` the tensor overlaps, each with whether it covers all of it."""
        if not stored.gradients:
            return []
        first, size = int(tensor.storage_offset()), tensor.numel()
        exact = stored.gradients.get(first)
        entries = {first: exact} if exact and exact[1] >= size else stored.gradients
        return [
            (leaf, first <= offset and offset + length <= first + size)
            for offset, (leaf, length) in entries.items()
            if offset < first + size and first < offset + length and leaf.gradient is stored
        ]

    def trace_of(self, tensor: Tensor, stored: Stored) -> Trace | None:
        """For a tensor that is a `.grad`, or an alias of one."""
        leaves = [leaf for leaf, _ in self.owners_of(tensor, stored) if leaf.record in self.holding]
        if not leaves:
            return None
        trace = Trace()
        trace.gradients, trace.is_gradient = {self.reading: sum(leaf.fed for leaf in leaves)}, True
        return trace

    def used_trace(self, tensor: Tensor) -> Trace | None:
        stored = self.tensors.find(tensor)
        trace = (stored and self.trace_of(tensor, stored)) or self.tensors.trace(tensor)
        if trace is not None and trace.gradients:
            self.note_use(trace)
        return trace

    # Operations

    def note_use(self, trace: Trace) -> None:
        mask = trace.gradients.get(self.reading, 0) & ~self._read if trace.is_gradient and trace.gradients else 0
        if mask:
            self._read |= mask
            self.recorder.emit(events.Read(self.recorder.parameters.in_mask(mask), self.reading))

    def is_use(self, call: Call, outputs: list[Tensor]) -> bool:
        """Taking an alias of a gradient, or changing it in place, is not yet a use of its values."""
        if outputs and (stored := self.tensors.find(outputs[0])) is not None and self.owners_of(outputs[0], stored):
            return False
        for source in call.traces:
            if source.gradients:
                self.note_use(source)
        return True

    def release(self, leaves: Iterable[Leaf]) -> None:
        """These leaves have let go of their `.grad`. Whoever still holds that tensor has its values."""
        for leaf in leaves:
            stored, leaf.gradient = leaf.gradient, None
            if stored is not None and stored() is not None and leaf.record in self.holding:
                trace = Trace()
                trace.gradients, trace.is_gradient = {self.reading: leaf.fed}, True
                self.note_use(trace)
                if stored.gradients and len(stored.gradients) == 1:
                    stored.trace, stored.aliases, stored.gradients = trace, None, None

    def note_writes(self, call: Call, written: list[Tensor], serial: int) -> None:
        columns = [argument for argument in call.args if isinstance(argument, (list, tuple))]
        by_position = call.kind.name.startswith("_foreach_") and all(len(c) == len(written) for c in columns)
        for position, target in enumerate(written):
            stored = self.tensors.find(target)
            if stored is None or not (stored.leaves or stored.gradients):
                continue
            given = [column[position] for column in columns] if by_position else call.inputs
            others = [t for t in given if isinstance(t, Tensor) and self.tensors.find(t) is not stored]
            source = self._joined(others)
            if owners := self.owners_of(target, stored):
                self._write_gradients(call, owners, source)
            elif not stored.gradients:
                for leaf in self._leaves_under(target, stored):
                    self._write_parameter(leaf, target, source, call.stack, serial)

    def _joined(self, tensors: list[Tensor]) -> Trace:
        joined = Trace()
        for tensor in tensors:
            if trace := self.used_trace(tensor):
                joined.fed |= trace.fed
                joined.zero = trace.zero and len(tensors) == 1
                if trace.gradients:
                    joined.gradients = merged_gradients(joined.gradients, trace.gradients)
        return joined

    def _leaves_under(self, target: Tensor, stored: Stored) -> Iterable[Leaf]:
        own = self.tensors.known_leaf(target)
        return [own] if own else stored.leaves if len(stored.leaves) < 4 or target.dim() == 1 else ()

    def _write_gradients(self, call: Call, owners: list[tuple[Leaf, bool]], source: Trace) -> None:
        name, value = call.kind.name, call.args[-1]
        self.recorder.nan_gradients.note_change()
        copies = name in _COPYING or assigns_all(call)
        by_zero = isinstance(value, (int, float)) and value == 0 and (name in _BY_ZERO or copies)
        for leaf, whole in owners:
            if leaf.record is None:
                continue
            if whole and (name in _ZEROING or by_zero):
                self.clear([leaf.record], call.stack)
            elif (whole and copies) or source.gradients:
                self._assign(leaf, source, call.stack, adds=not (whole and copies))

    def _assign(self, leaf: Leaf, trace: Trace | None, stack: Stack, adds: bool = False) -> None:
        if leaf.record is None:
            return
        if trace is not None and trace.zero and not trace.gradients:
            self.clear([leaf.record], stack)
            return
        self.holding.add(leaf.record)
        self.recorder.nan_gradients.note_change()
        self._read &= ~leaf.fed
        ingredients = self._ingredients(trace.gradients if trace else None, leaf)
        self.recorder.nan_gradients.watches.assign(leaf.record, ingredients, adds)
        self.recorder.emit(events.Assigned(leaf.record, ingredients, adds))

    def _write_parameter(self, leaf: Leaf, value: Tensor, source: Trace, stack: Stack, serial: int) -> None:
        if leaf.record is None:
            return
        if source.gradients:
            ingredients = self._ingredients(source.gradients, leaf)
            self.recorder.nan_gradients.note_change()
            self.recorder.nan_gradients.watches.assign(leaf.record, ingredients, adds=True)
            self.recorder.nan_gradients.check_gradients([leaf.record], [value], skipped=True)
            self.recorder.emit(events.HandUpdate(leaf.record, ingredients, stack, serial))
            self.updated_by_hand = True
        elif self._overwritten.get(leaf.record) is not True:
            sources = self.recorder.parameters.in_mask(source.fed & ~leaf.fed)
            self._overwritten[leaf.record] = any(parameter.owners for parameter in sources)
            self.recorder.emit(events.Overwritten(leaf.record, sources))

    def note_swap(self, swap: Swap, tensor: Tensor, value: Tensor, stack: Stack, serial: int) -> None:
        """After `tensor.data = value`."""
        if self.tensors.find(value) is swap.stored:
            return
        source = self._joined([value])
        for leaf, _ in swap.gradient_of:
            self._assign(leaf, source, stack)
            self._locate(leaf, tensor)
        if swap.leaf is not None:
            self._write_parameter(swap.leaf, value, source, stack, serial)

    def _ingredients(self, sources: Readings | None, target: Leaf) -> events.Ingredients:
        """A piece of flattened gradients is taken to be the parameter's own, where its own are among them."""
        if not sources or target.record is None:
            return ()
        if len(sources) >= MOST_READINGS:
            self.recorder.emit(_MANY_READINGS)
        if mine := [(reading, [target.record]) for reading, mask in sources.items() if mask & target.fed]:
            return mine
        return [(reading, self.recorder.parameters.in_mask(mask)) for reading, mask in sources.items()]


def _is_zero(grad: Tensor) -> bool:
    if type(grad) is not Tensor or grad.is_meta or grad.is_sparse:
        return False
    with internals.undispatched():
        return not grad.any()
