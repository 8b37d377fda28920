"""Finds the record of a tensor or a storage, without a reference to either.

A weak reference to a tensor would break `swap_tensors`, so leaves are found by `id` and confirmed by their storage.
"""

from __future__ import annotations

import collections
import operator
from collections.abc import Iterable

from torch import Tensor
from torch.nn import Parameter

from autograd_probe.capture import internals
from autograd_probe.capture.backward.fuses import DEEP
from autograd_probe.capture.backward.graph import Graph
from autograd_probe.capture.internals import Node, base_of, grad_fn_of
from autograd_probe.capture.masks import indices
from autograd_probe.capture.records import OP, Leaf, Op, Stored, Trace, combine

RESTING_BITS = 4096  # a dead leaf's bit is given out again only after this many others have died
MOST_ALIASES = 64


class Tensors:
    def __init__(self) -> None:
        self.owner = object()
        self.storages: dict[int, Stored] = {}
        self.leaves: dict[int, Leaf] = {}
        self.by_index: list[Leaf] = []
        self.made = 0  # counts new leaves and names, after which lists of leaves may be out of date
        self._free: collections.deque[int] = collections.deque()
        # A callback written in Python could swallow a KeyboardInterrupt; list.append can't.
        self._dead: list[Stored] = []
        self._bury = self._dead.append

    def find(self, tensor: Tensor) -> Stored | None:
        try:
            storage = tensor.untyped_storage()
        except (RuntimeError, ValueError):  # sparse, lazy or wrapped by torch.func
            return None
        stored = self.storages.get(id(storage))
        return stored if stored is not None and stored() is storage else None

    def stored(self, tensor: Tensor) -> Stored | None:
        try:
            storage = tensor.untyped_storage()
        except (RuntimeError, ValueError):
            return None
        stored = self.storages.get(id(storage))
        if stored is None or stored() is not storage:
            while self._dead:
                self._forget(self._dead.pop())
            stored = self.storages[id(storage)] = Stored(storage, self._bury)
            stored.key = id(storage)
        return stored

    def _forget(self, stored: Stored) -> None:
        if self.storages.get(stored.key) is stored:
            del self.storages[stored.key]
        for leaf in stored.leaves:
            if leaf.storage is stored:
                self._retire(leaf)
        stored.trace = stored.aliases = stored.gradients = None

    def _retire(self, leaf: Leaf) -> None:
        if self.leaves.get(leaf.key) is leaf:
            del self.leaves[leaf.key]
        leaf.storage, leaf.cuts = None, ()
        self._free.append(leaf.index)

    def known_leaf(self, tensor: Tensor) -> Leaf | None:
        leaf = self.leaves.get(id(tensor))
        if leaf is None:
            return None
        try:
            return leaf if leaf.storage is not None and leaf.storage() is tensor.untyped_storage() else None
        except (RuntimeError, ValueError):
            return None

    def leaf(self, tensor: Tensor) -> Leaf:
        return self.known_leaf(tensor) or self._storageless_leaf(tensor) or self.new_leaf(tensor)

    def _storageless_leaf(self, tensor: Tensor) -> Leaf | None:
        leaf = self.leaves.get(id(tensor))
        return leaf if leaf and leaf.storage is None and self.stored(tensor) is None else None

    def new_leaf(self, tensor: Tensor) -> Leaf:
        stored = self.stored(tensor)
        index = self._free.popleft() if len(self._free) > RESTING_BITS else len(self.by_index)
        leaf = self.leaves[id(tensor)] = Leaf(index, id(tensor), stored, isinstance(tensor, Parameter))
        self.by_index[index : index + 1] = [leaf]
        self.made += 1
        if stored is not None:
            if not leaf.is_parameter and (trace := self.without_history(tensor)):
                leaf.cuts = trace.cuts
            self._add(stored, leaf)
        return leaf

    def _add(self, stored: Stored, leaf: Leaf) -> None:
        stored.leaves += (leaf,)
        if not leaf.is_parameter and len(inputs := [x for x in stored.leaves if not x.is_parameter]) > MOST_ALIASES:
            self._retire(inputs[0])
            stored.leaves = tuple(other for other in stored.leaves if other is not inputs[0])

    def move(self, leaf: Leaf, tensor: Tensor) -> None:
        """The leaf's tensor has a new storage."""
        stored = self.stored(tensor)
        if stored is not leaf.storage:
            if leaf.storage is not None:
                leaf.storage.leaves = tuple(other for other in leaf.storage.leaves if other is not leaf)
            leaf.storage = stored
            if stored is not None:
                self._add(stored, leaf)
        self.leaves[id(tensor)] = leaf

    def leaves_in(self, mask: int) -> list[Leaf]:
        return [self.by_index[index] for index in indices(mask)]

    def trace(self, tensor: Tensor) -> Trace | None:
        if type(tensor) is Parameter:
            leaf = self.leaves.get(id(tensor))
            if leaf is None or leaf.storage is None or leaf.storage() is not tensor.untyped_storage():
                leaf = self.leaf(tensor)
            return leaf if tensor.requires_grad else leaf.while_frozen
        if tensor.requires_grad:
            # Asking a view for its grad_fn can rebuild it, or raise; its base came from the same place.
            base = base_of(tensor)
            if base is not None and base.requires_grad:
                tensor = base
            node = grad_fn_of(tensor)
            if node is None:
                return self.leaf(tensor)
            op: Op | None = node.metadata.get(OP)
            if op is None or op.owner is not self.owner:
                return self._adopt(node)
            return op.passed[tensor.output_nr] if op.passed else op
        if type(tensor) is not Tensor and isinstance(tensor, Parameter):  # that check is slow
            return self.leaf(tensor).while_frozen
        return self.without_history(tensor)

    def op_of(self, node: Node) -> Op:
        op: Op | None = node.metadata.get(OP)
        return op if op is not None and op.owner is self.owner else self._adopt(node)

    def leaves_of(self, tensors: list[Tensor]) -> list[Leaf]:
        """As `leaf` for each, at the speed of C while all are known."""
        leaves = list(map(self.leaves.get, map(id, tensors)))
        try:
            if all(map(operator.is_, [leaf.storage() for leaf in leaves], map(Tensor.untyped_storage, tensors))):  # type: ignore[misc, union-attr]
                return leaves  # type: ignore[return-value]
        except (AttributeError, TypeError, RuntimeError, ValueError):
            pass
        return list(map(self.leaf, tensors))

    def traces(self, tensors: Iterable[Tensor]) -> list[Trace]:
        return [trace for tensor in tensors if (trace := self.trace(tensor))]

    def without_history(self, tensor: Tensor) -> Trace | None:
        stored = self.find(tensor)
        if stored is None:
            return None
        return stored.aliases.get(internals.address_of(tensor), stored.trace) if stored.aliases else stored.trace

    def remember(self, tensor: Tensor, trace: Trace) -> None:
        stored = self.stored(tensor)
        if stored is None:
            return
        if stored.trace is None and not trace.own_counter:
            stored.trace = trace
        else:
            aliases = stored.aliases = stored.aliases or {}
            aliases.pop(address := internals.address_of(tensor), None)
            aliases[address] = trace
            if len(aliases) > MOST_ALIASES:
                lost = aliases.pop(next(iter(aliases)))
                stored.lost_data_alias |= lost.own_counter
                stored.lost_origin |= _cut_lines(lost) != _cut_lines(stored.trace)

    def _adopt(self, top: Node) -> Op:
        """Work out what fed a node that was made unseen, or under an earlier probe."""
        traces: list[Trace] = []
        nodes, seen = [top], {top}
        for node in nodes:
            known = node.metadata.get(OP)
            if type(node) is internals.ACCUMULATOR:
                traces.append(self.leaf(node.variable))
            elif known is not None and known.owner is self.owner:
                traces.append(known)
            else:
                fresh = {child: None for child, _ in node.next_functions if child is not None and child not in seen}
                nodes += fresh
                seen.update(fresh)
        if len(nodes) > DEEP:
            Graph([top])  # for its fuses
        op = Op()
        if earlier := top.metadata.get(OP):
            vars(op).update(vars(earlier), leaves=(), entering=(), dead=(), passed=(), gradients=None)
        op.owner, op.form = self.owner, (op.stack, type(top))
        combine(op, traces)
        top.metadata[OP] = op
        return op


def _cut_lines(trace: Trace | None) -> set[object]:
    return {taint.stack for taint in trace.cuts} if trace else set()


def tensors_in(values: Iterable[object]) -> list[Tensor]:
    """Those among the values, or one level down in a list or tuple."""
    found: list[Tensor] = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)) and (len(value) <= 64 or not isinstance(value[-1], (int, float))):
            found += [item for item in value if isinstance(item, Tensor)]
    return found


def tensors_within(value: object, depth: int = 3) -> list[tuple[str, Tensor]]:
    """The tensors in a module's arguments or results, each with the subscripts that lead to it."""
    if isinstance(value, Tensor):
        return [("", value)]
    if not depth or not isinstance(value, (dict, list, tuple)):
        return []
    items = dict.items(value) if isinstance(value, dict) else enumerate(value[:256])
    return [(f"[{key!r}]{path}", tensor) for key, item in items for path, tensor in tensors_within(item, depth - 1)]


def tensors_nested(values: Iterable[object], budget: int = 256) -> list[Tensor]:
    """Those among the first entries of nested lists, as `torch.tensor` takes them."""
    entries = list(values)
    for entry in entries:
        if isinstance(entry, (list, tuple)):
            entries += entry[: max(budget - len(entries), 0)]
    return [entry for entry in entries if isinstance(entry, Tensor)]


def extent_of(tensor: Tensor) -> tuple[int, int] | None:
    """The bytes of its storage that a tensor covers, if it leaves no gaps."""
    if tensor.is_nested:
        return None
    if tensor.is_contiguous():
        start = int(tensor.storage_offset()) * tensor.element_size()
        return start, start + tensor.nbytes
    reach = 1 + sum((size - 1) * stride for size, stride in zip(tensor.size(), tensor.stride(), strict=True))
    first, width = int(tensor.storage_offset()), tensor.element_size()
    return (first * width, (first + reach) * width) if reach <= tensor.numel() else None


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    return () if tensor.is_nested else tuple(tensor.size())
