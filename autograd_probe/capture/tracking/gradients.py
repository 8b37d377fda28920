"""Follows each `.grad` from the backward that fills it until it is cleared, and tells the ledger of what happens."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from torch import Tensor

from autograd_probe import events
from autograd_probe.capture.internals.tensors import safe_version_of
from autograd_probe.capture.state.deposits import has_none
from autograd_probe.capture.state.masks import union
from autograd_probe.capture.state.op import Op
from autograd_probe.capture.state.part import Part
from autograd_probe.capture.state.provenance import MOST_READINGS, Detached, Leaf, Provenance, Readings, StorageRecord
from autograd_probe.capture.state.readout import Readout
from autograd_probe.capture.state.running import RunningOp
from autograd_probe.source.lines import Stack

Change = events.Cleared | events.Forgotten | events.Assigned
Stamp = tuple[StorageRecord | None, int]  # a `.grad`'s storage and version

_MANY_READINGS = events.Limit(f"a value computed from gradients is traced to the latest {MOST_READINGS} backwards only")


class Gradients(Part):
    readout: Readout

    def setup(self) -> None:
        self.reading = events.Reading()  # the gradients as the latest backward left them
        self.reading_before_gap = self.reading  # the one at which recording last paused, or began
        self.holding: set[events.Parameter] = set()  # the ledger lists something in these parameters' `.grad`
        self.stepped: set[events.Parameter] = set()  # those among them whose `.grad` a step has applied
        self.used_up: set[events.Parameter] = set()  # nothing has come to their `.grad` since a step applied it
        self.followers: list[Callable[[Change], None]] = []  # checks that are told of each change before the sinks
        self.was_touched = False  # the program has written to a `.grad`, or used one in the middle of a backward
        self.was_exchanged = False  # the program has passed gradients to a collective since the latest backward
        self.sent_mask = 0  # the leaves whose gradient it has ever passed to one
        self.read_mask = 0  # the leaves whose gradient it has ever used
        self.ever_copied: set[events.Parameter] = set()  # their gradient has gone into another's `.grad`
        self._left_between_blocks: dict[events.Parameter, Stamp] = {}
        self._looked_at: set[events.Parameter] = set()
        self._used_mask = 0  # the leaves whose gradient has been used since the latest backward

    def begin_reading(self, reading: events.Reading) -> None:
        self.reading = reading
        self.was_exchanged = False
        self._used_mask = 0

    def note_deposit(self, parameters: list[events.Parameter]) -> None:
        self.holding.update(parameters)
        self.used_up.difference_update(parameters)
        self._used_mask = 0

    # Changes

    def _announce(self, change: Change) -> None:
        for follower in self.followers:
            follower(change)
        self.context.emit(change)

    def clear(
        self,
        parameters: list[events.Parameter],
        stack: Stack | None,
        by: events.Module | events.Optimizer | None = None,
    ) -> None:
        """These gradients have become None or zeros; at an unknown line, if `stack` is None."""
        if not parameters and not by:
            return
        if self.tensors.flat_of:  # the pieces of a flat parameter have no `.grad` of their own
            flats = set(parameters)
            parameters = parameters + [piece for piece, flat in self.tensors.flat_of.items() if flat in flats]
        self.holding.difference_update(parameters)
        self.stepped.difference_update(parameters)
        if self._left_between_blocks:
            for parameter in parameters:
                self._left_between_blocks.pop(parameter, None)
        self._announce(events.Cleared(parameters, stack, by))

    def forget(self, parameters: list[events.Parameter]) -> None:
        """What these gradients hold is no longer known."""
        if parameters:
            self.stepped.difference_update(parameters)
            self.used_up.difference_update(parameters)
            self._announce(events.Forgotten(parameters))

    def assign(self, leaf: Leaf, value: Provenance | None, stack: Stack, adds: bool = False) -> None:
        """The leaf's `.grad` has been given a value, or with `adds` has had it mixed in."""
        if leaf.record is None:
            return
        sources = value.gradients if value else None
        if is_zero(value) and not sources:
            self.clear([leaf.record], stack)
            return
        self.holding.add(leaf.record)
        self.used_up.discard(leaf.record)
        self._used_mask &= ~leaf.leaf_mask
        ingredients = self.ingredients(sources, leaf)
        for _, parameters in ingredients:
            if parameters != [leaf.record]:
                self.ever_copied.update(parameters)
        self._announce(events.Assigned(leaf.record, ingredients, adds))

    def ingredients(self, sources: Readings | None, target: Leaf) -> events.Ingredients:
        """Return the gradients that went into a value for this leaf.

        A piece of flattened gradients is taken to be the parameter's own, where its own are among them.
        """
        if not sources or target.record is None:
            return ()
        if len(sources) >= MOST_READINGS:
            self.context.emit(_MANY_READINGS)
        own = [(reading, [target.record]) for reading, mask in sources.items() if mask & target.leaf_mask]
        return own or [(reading, self.tensors.parameters_in(mask)) for reading, mask in sources.items()]

    # Changes that the probe did not see

    def reconcile(self, parameters: list[events.Parameter], grads: list[Tensor | None]) -> None:
        """Catch up with what was done to the gradients unseen, as by an optimizer that clears them in its step."""
        self._recover(parameters)
        if self.holding.isdisjoint(parameters):
            return
        if not (self.stepped or self._left_between_blocks or has_none(grads)):
            return
        zeroed = self._zeroed_unseen(parameters, grads)
        gone = []
        changed = []
        for parameter, grad in zip(parameters, grads, strict=True):
            if parameter not in self.holding:
                continue
            if grad is None or parameter in zeroed:
                gone.append(parameter)
            elif parameter in self._left_between_blocks:
                storage, version = self._left_between_blocks.pop(parameter)
                if storage is not self.tensors.storage(grad) or version != safe_version_of(grad):
                    changed.append(parameter)
        self.clear(gone, None)
        self.forget(changed)

    def _recover(self, parameters: list[events.Parameter]) -> None:
        """After an interrupt, take each gradient to hold something unknown, until it is seen to be cleared."""
        recovered = self.context.recovered_parameters
        if recovered is not None and not recovered.issuperset(parameters):
            in_doubt = [parameter for parameter in parameters if parameter not in recovered]
            self.holding.update(in_doubt)
            self.forget(in_doubt)
            recovered.update(in_doubt)

    def note_step(self, parameters: Sequence[events.Parameter]) -> None:
        self.stepped.update(parameters)
        self.used_up.update(self.holding.intersection(parameters))
        self._looked_at.clear()

    def _zeroed_unseen(self, parameters: list[events.Parameter], grads: list[Tensor | None]) -> set[events.Parameter]:
        """Return those whose applied gradient is all zeros now. A device is asked only once between two steps."""
        applied = {
            parameter: grad
            for parameter, grad in zip(parameters, grads, strict=True)
            if grad is not None and parameter in self.stepped and parameter not in self._looked_at
        }
        self._looked_at.update(parameter for parameter, grad in applied.items() if not grad.is_cpu)
        magnitudes = self.readout.magnitudes_now(list(applied.values()))
        return {parameter for parameter, magnitude in zip(applied, magnitudes, strict=True) if magnitude == 0}

    def leave_until_next_block(self, tensors: list[Tensor]) -> None:
        """Note the applied gradients of these parameters as they are, to know them again if nothing changes them."""
        for tensor in tensors:
            leaf = self.tensors.known_leaf(tensor)
            if leaf and leaf.record and leaf.record in self.stepped and tensor.grad is not None:
                stamp = self.tensors.storage(tensor.grad), safe_version_of(tensor.grad)
                self._left_between_blocks.setdefault(leaf.record, stamp)

    def forget_applied(self) -> None:
        """Forget the applied gradients, but for those that `leave_until_next_block` has noted."""
        self.forget(list(self.stepped - self._left_between_blocks.keys()))

    # Where gradients lie, so that an operation on one, or on a view of one, can be told from others

    def locate(self, leaf: Leaf, grad: Tensor) -> None:
        storage = self.tensors.storage(grad)
        if storage is None:
            return
        if storage.gradients is None:
            storage.gradients = {}
        storage.gradients[int(grad.storage_offset())] = leaf, grad.numel()
        leaf.grad_storage = storage
        self.context.was_any_grad_fetched = True

    def owners_of(self, tensor: Tensor, storage: StorageRecord) -> list[tuple[Leaf, bool]]:
        """Return the leaves whose `.grad` the tensor overlaps, each with whether it covers all of that."""
        entries = storage.gradients
        if not entries:
            return []
        start = int(tensor.storage_offset())
        end = start + tensor.numel()
        if start in entries and start + entries[start][1] >= end:  # the usual case, which needs no search
            entries = {start: entries[start]}
        return [
            (leaf, start <= offset and offset + length <= end)
            for offset, (leaf, length) in entries.items()
            if offset < end and start < offset + length and leaf.grad_storage is storage
        ]

    def provenance_of(self, tensor: Tensor, storage: StorageRecord) -> Detached | None:
        """Return the provenance of a tensor that is a `.grad`, or an alias of one."""
        leaves = [leaf for leaf, _ in self.owners_of(tensor, storage) if leaf.record in self.holding]
        if not leaves:
            return None
        return self._gradient_of(sum(leaf.leaf_mask for leaf in leaves))

    def _gradient_of(self, leaf_mask: int) -> Detached:
        gradient = Detached()
        gradient.gradients = {self.reading: leaf_mask}
        gradient.is_gradient = True
        return gradient

    def release(self, leaves: Iterable[Leaf]) -> None:
        """These leaves have let go of their `.grad`. Whoever still holds that tensor has its values."""
        for leaf in leaves:
            storage = leaf.grad_storage
            leaf.grad_storage = None
            if storage is None or storage() is None or leaf.record not in self.holding:
                continue
            gradient = self.use_of(leaf)
            if storage.gradients and len(storage.gradients) == 1:
                storage.provenance = gradient
                storage.aliases = storage.gradients = None

    # Uses. A gradient that the program has used was not computed in vain, even if no step applies it.

    def use(self, tensor: Tensor) -> Provenance | None:
        """Note that the tensor's values are used, in case it is a gradient, and return its provenance."""
        storage = self.tensors.known_storage(tensor)
        provenance = (storage and self.provenance_of(tensor, storage)) or self.tensors.provenance(tensor)
        if provenance is not None:
            self.note_use(provenance)
        return provenance

    def use_of(self, leaf: Leaf) -> Detached:
        """Note that the leaf's gradient is used, and return its provenance."""
        gradient = self._gradient_of(leaf.leaf_mask)
        self.note_use(gradient)
        return gradient

    def note_use(self, value: Provenance) -> None:
        if not value.gradients or not isinstance(value, Detached) or not value.is_gradient:
            return
        newly_used = value.gradients.get(self.reading, 0) & ~self._used_mask
        if newly_used:
            self._used_mask |= newly_used
            self.read_mask |= newly_used
            self.context.emit(events.Read(self.tensors.parameters_in(newly_used), self.reading))

    def note_sent(self, gradients: Readings) -> None:
        """These went into a collective, which may change them without moving their version."""
        self.was_touched = self.was_exchanged = True
        self.sent_mask |= union(gradients.values())

    def is_use(self, call: RunningOp, outputs: list[Tensor]) -> bool:
        """Note and say whether the call uses its gradients. Taking an alias, or changing one in place, is no use."""
        if outputs:
            storage = self.tensors.known_storage(outputs[0])
            if storage is not None and self.owners_of(outputs[0], storage):
                return False
        for source in call.sources:
            self.note_use(source)
        return True


def is_zero(value: Provenance | None) -> bool:
    """Whether the way in which a value was made shows that it is zero."""
    if isinstance(value, Op):
        return value.arithmetic.times_zero
    return isinstance(value, Detached) and value.is_zero
