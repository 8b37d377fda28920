"""The registry that finds the record of a tensor or a storage, without holding a reference to either.

A weak reference to a tensor would break `torch.utils.swap_tensors`. So records hang on weak references to storages,
and a leaf is found by its `id` and confirmed by its storage.
"""

from __future__ import annotations

import collections
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from autograd_probe import events
from autograd_probe.capture.internals.nodes import ACCUMULATE_GRAD, Node, grad_fn_of
from autograd_probe.capture.internals.tensors import (
    address_of,
    base_of,
    has_own_dispatch,
    is_flat_shard,
    sparse_values,
    unprofiled,
)
from autograd_probe.capture.state.deep_graphs import DEEP
from autograd_probe.capture.state.flat_parameters import FlatParameter
from autograd_probe.capture.state.graph import Graph
from autograd_probe.capture.state.masks import indices
from autograd_probe.capture.state.op import OP, Op
from autograd_probe.capture.state.provenance import CutPoint, Detached, Leaf, Provenance, StorageRecord
from autograd_probe.interrupts import let_interrupt_pass

RESTING_BITS = 4096  # a dead leaf's bit is given out again only after this many others have died
MOST_ALIASES = 64
_NO_STORAGE = (RuntimeError, ValueError)  # what a sparse or lazy tensor, or one of torch.func's, raises if asked for it


class Tensors:
    def __init__(self) -> None:
        self.token = object()  # operations bear it, so that they don't keep the registry alive
        self.generation = 0  # rises with each new leaf or name, after which lists of leaves may be out of date
        self.parameter_count = 0  # of those that it has ever met
        self.touched: set[StorageRecord] | None = None  # if asked for: the storages that get a provenance or a write
        self.flats: dict[int, FlatParameter] = {}  # FullyShardedDataParallel's, by the tensor's id
        self.flat_of: dict[events.Parameter, events.Parameter] = {}  # for each piece that no optimizer can own
        self._storages: dict[int, StorageRecord] = {}  # by the storage's id
        self._leaves: dict[int, Leaf] = {}  # by the tensor's id
        self._leaves_by_bit: list[Leaf] = []
        self._free_bits: collections.deque[int] = collections.deque()
        # A callback written in Python could swallow a KeyboardInterrupt; list.append can't.
        self._dead: list[StorageRecord] = []
        self._bury = self._dead.append

    # Storages

    def known_storage(self, tensor: Tensor) -> StorageRecord | None:
        try:
            storage = tensor.untyped_storage()
        except _NO_STORAGE as error:
            let_interrupt_pass(error)
            return None
        record = self._storages.get(id(storage))
        if record is None or record() is not storage:
            return None
        return record

    def storage(self, tensor: Tensor) -> StorageRecord | None:
        """Return the record of the tensor's storage, and make one if need be. Some tensors have no storage."""
        try:
            storage = tensor.untyped_storage()
        except _NO_STORAGE as error:
            let_interrupt_pass(error)
            return None
        record = self._storages.get(id(storage))
        if record is None or record() is not storage:
            while self._dead:
                self._forget(self._dead.pop())
            record = self._storages[id(storage)] = StorageRecord(storage, self._bury)
            record.storage_id = id(storage)
        return record

    def storage_of_values(self, tensor: Tensor) -> StorageRecord | None:
        """Return the record on which writes to the tensor are logged. A sparse one has only that of its values."""
        if tensor.layout is torch.strided:
            return self.storage(tensor)
        with unprofiled():
            values = None if has_own_dispatch(tensor) else sparse_values(tensor)
        if values is None:
            return self.storage(tensor)
        return self.storage(values)

    def _forget(self, record: StorageRecord) -> None:
        if self._storages.get(record.storage_id) is record:
            del self._storages[record.storage_id]
        for leaf in record.leaves:
            if leaf.storage is record:
                self._retire(leaf)
        record.provenance = record.aliases = record.gradients = None

    # Leaves

    def known_leaf(self, tensor: Tensor) -> Leaf | None:
        leaf = self._leaves.get(id(tensor))
        if leaf is None or leaf.storage is None:
            return None
        try:
            if leaf.storage() is tensor.untyped_storage():
                return leaf
        except _NO_STORAGE as error:
            let_interrupt_pass(error)
        return None

    def leaf(self, tensor: Tensor) -> Leaf:
        return self.known_leaf(tensor) or self._leaf_without_storage(tensor) or self.new_leaf(tensor)

    def _leaf_without_storage(self, tensor: Tensor) -> Leaf | None:
        leaf = self._leaves.get(id(tensor))
        if leaf is not None and leaf.storage is None and (self.storage(tensor) is None or is_flat_shard(tensor)):
            return leaf
        return None

    def leaves_of(self, tensors: list[Tensor]) -> list[Leaf]:
        """Return `leaf` of each, at the speed of C while all are known."""
        leaves: list[Any] = list(map(self._leaves.get, map(id, tensors)))
        try:
            recorded_storages = [leaf.storage() for leaf in leaves]
            if all(map(operator.is_, recorded_storages, map(Tensor.untyped_storage, tensors))):
                return leaves
        except (AttributeError, TypeError, *_NO_STORAGE) as error:  # one is new, or has no storage
            let_interrupt_pass(error)
        return list(map(self.leaf, tensors))

    def new_leaf(self, tensor: Tensor) -> Leaf:
        storage = self.storage(tensor)
        bit = len(self._leaves_by_bit)
        if len(self._free_bits) > RESTING_BITS:
            bit = self._free_bits.popleft()
        leaf = self._leaves[id(tensor)] = Leaf(bit, id(tensor), storage, isinstance(tensor, Parameter))
        self._leaves_by_bit[bit : bit + 1] = [leaf]
        self.generation += 1
        self.parameter_count += leaf.is_parameter
        if storage is not None:
            earlier = self.detached(tensor)  # as in `x.detach().requires_grad_()`
            if earlier is not None and not leaf.is_parameter:
                leaf.cuts = earlier.cuts
            self._add(storage, leaf)
        return leaf

    def _add(self, storage: StorageRecord, leaf: Leaf) -> None:
        storage.leaves += (leaf,)
        if leaf.is_parameter:
            return
        # A data set's storage outlives the slices of it that each iteration makes a leaf of.
        inputs = [other for other in storage.leaves if not other.is_parameter]
        if len(inputs) > MOST_ALIASES:
            self._retire(inputs[0])
            storage.leaves = tuple(other for other in storage.leaves if other is not inputs[0])

    def _retire(self, leaf: Leaf) -> None:
        if self._leaves.get(leaf.tensor_id) is leaf:
            del self._leaves[leaf.tensor_id]
        leaf.storage = None
        leaf.cuts = ()
        self._free_bits.append(leaf.index)

    def move(self, leaf: Leaf, tensor: Tensor) -> None:
        """Follow a leaf whose tensor may have been given another storage."""
        storage = self.storage(tensor)
        if storage is not leaf.storage:
            if leaf.storage is not None:
                leaf.storage.leaves = tuple(other for other in leaf.storage.leaves if other is not leaf)
            leaf.storage = storage
            if storage is not None:
                self._add(storage, leaf)
        self._leaves[id(tensor)] = leaf

    def leaves_in(self, mask: int) -> list[Leaf]:
        return [self._leaves_by_bit[bit] for bit in indices(mask)]

    def parameters_in(self, mask: int) -> list[events.Parameter]:
        """Return the records of those leaves in the mask that have a name."""
        return list(dict.fromkeys(leaf.record for leaf in self.leaves_in(mask) if leaf.record))

    def described(self, cut: CutPoint) -> events.Cut:
        sources = self.parameters_in(cut.leaf_mask)
        later = list(map(self.described, cut.later))
        return events.Cut(cut.kind, cut.stack, cut.operation, sources, cut.at, cut.from_many, cut.standing, later)

    # Provenance

    def provenance(self, tensor: Tensor) -> Provenance | None:
        """Return where the tensor came from. Nothing is known of one that no leaf has fed, such as a batch of data."""
        if type(tensor) is Parameter:
            leaf = self._leaves.get(id(tensor))
            if leaf is None or leaf.storage is None or leaf.storage() is not tensor.untyped_storage():
                leaf = self.leaf(tensor)
            if tensor.requires_grad:
                return leaf
            return leaf.while_frozen
        if tensor.requires_grad:
            # Asking a view for its grad_fn can rebuild it, or raise; its base came from the same place.
            base = base_of(tensor)
            if base is not None and base.requires_grad:
                if self.flats and id(base) in self.flats and is_flat_shard(base):
                    return self.flats[id(base)].provenance_of(tensor, base)
                tensor = base
            node = grad_fn_of(tensor)
            if node is None:
                return self.leaf(tensor)
            op: Op | None = node.metadata.get(OP)
            if op is None or op.registry is not self.token:
                return self._adopt(node)
            if op.passed_on:
                return op.passed_on[tensor.output_nr % len(op.passed_on)]
            return op
        if type(tensor) is not Tensor and isinstance(tensor, Parameter):  # the second check is slow
            return self.leaf(tensor).while_frozen
        return self.detached(tensor)

    def provenances(self, values: Iterable[object]) -> list[Provenance]:
        """Return what is known of the tensors among the values."""
        found = [self.provenance(value) for value in values if isinstance(value, Tensor)]
        return [provenance for provenance in found if provenance is not None]

    def op_of(self, node: Node) -> Op:
        op: Op | None = node.metadata.get(OP)
        if op is None or op.registry is not self.token:
            return self._adopt(node)
        return op

    def detached(self, tensor: Tensor) -> Detached | None:
        """Return the provenance that `remember` noted for the tensor, or for another in its storage."""
        storage = self.known_storage(tensor)
        if storage is None:
            return None
        if storage.aliases:
            return storage.aliases.get(address_of(tensor), storage.provenance)
        return storage.provenance

    def remember(self, tensor: Tensor, provenance: Detached) -> None:
        """Note the provenance of a tensor that has no graph node to keep it on."""
        storage = self.storage(tensor)
        if storage is None:
            return
        if self.touched is not None:
            self.touched.add(storage)
        if storage.provenance is None and not provenance.has_own_version:
            storage.provenance = provenance
            return
        aliases = storage.aliases = storage.aliases or {}
        address = address_of(tensor)
        aliases.pop(address, None)  # so that it becomes the latest
        aliases[address] = provenance
        if len(aliases) > MOST_ALIASES:
            oldest = aliases.pop(next(iter(aliases)))
            storage.lost_data_alias |= oldest.has_own_version
            storage.lost_cut |= _cut_lines(oldest) != _cut_lines(storage.provenance)

    def replace(self, tensor: Tensor, old: Detached, equal: Detached) -> None:
        """Put an equal provenance in the place of the one that has just been remembered for the tensor."""
        storage = self.storage(tensor)
        if storage is not None and storage.provenance is old:
            storage.provenance = equal
        else:
            self.remember(tensor, equal)

    def _adopt(self, top: Node) -> Op:
        """Work out what fed a node that was made unseen, or under an earlier probe, by walking down from it."""
        sources: list[Provenance] = []
        edges = [(top, 0)]
        seen = set(edges)
        for node, result in edges:
            known = node.metadata.get(OP)
            if type(node) is ACCUMULATE_GRAD:
                sources.append(self.leaf(node.variable))
            elif known is not None and known.registry is self.token:
                sources.append(known.of_result(result))
            else:
                fresh = {edge: None for edge in node.next_functions if edge[0] is not None and edge not in seen}
                edges += fresh
                seen.update(fresh)
        if len(edges) > DEEP:
            Graph([top])  # Python has now seen these nodes, and walking them makes them safe to free
        return Op.adopted(top, sources, self.token)


def _cut_lines(provenance: Provenance | None) -> set[object]:
    if provenance is None:
        return set()
    return {cut.stack for cut in provenance.cuts}
