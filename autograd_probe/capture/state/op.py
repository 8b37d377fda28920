"""The record of an operation that made a result with a history. It lives in the metadata of its nodes, and dies with
their graph.

`tracking/op_records.py` writes the record when the operation runs. What is learned besides has one attribute for each
file that writes it, as the end of `Op` lists.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

from torch import Tensor

from autograd_probe import events
from autograd_probe.capture.internals.functions import UNSEEN, Kind, Role
from autograd_probe.capture.internals.nodes import Node
from autograd_probe.capture.state.masks import without
from autograd_probe.capture.state.provenance import (
    CutPoint,
    Detached,
    Leaf,
    Provenance,
    StorageRecord,
    merged_cuts,
    reachable_from,
)
from autograd_probe.source.lines import Stack, TorchPart

OP = "autograd_probe"  # the key of the record in a node's metadata


class AllPairs(NamedTuple):
    """An operation took a column and a vector of the same length, and so made a square."""

    column: int  # which of its two operands that is
    length: int


class Arithmetic(NamedTuple):
    """What the split into terms needs to know about a sum, a product or an assignment, and the graph won't tell."""

    times_zero: bool = False
    times_negative: bool = False
    is_reciprocal: bool = False  # as in `1 / x`, which is no weighting of x
    detached_summands: tuple[tuple[Detached, bool], ...] = ()  # each with whether it is subtracted
    slot: int | None = None  # the element of a vector that it wrote to
    assigns_to_itself: bool = False  # as the assignment does that ends `v[0] *= 2`
    all_pairs: AllPairs | None = None  # for a difference


class Label(NamedTuple):
    """The name under which a container held a result: `fit` for the key of a dict, or `losses[0]` for a list."""

    name: str
    is_key: bool
    depth: int  # of the stack at which it was seen


class SavedTensor(NamedTuple):
    """A tensor as it was when something saved it for backward."""

    storage: StorageRecord
    version: int
    shape: tuple[int, ...]
    extent: tuple[int, int] | None
    address: int
    fingerprint: Tensor | None = None
    layout: object = None  # its offset, shape and strides, which tell apart tensors that have no extent
    is_recomputed: bool = False  # it was made in the checkpoint that saved it


@dataclass(eq=False)
class HooksRegion:
    """A stretch of the forward under someone's saved-tensor hooks."""

    kind: str  # checkpoint, recomputation or hooks
    stack: Stack
    module: str
    serial: int
    outer: HooksRegion | None
    inputs: tuple[SavedTensor, ...] = ()  # of a checkpoint
    module_record: events.Module | None = None  # the one that `module` names
    is_selective: bool = False
    is_foreign: bool = False  # the hooks are not torch's own
    unpack_code: CodeType | None = None  # of the hook that gives the tensors back
    saves: list[tuple[events.Operation, SavedTensor, str]] = field(default_factory=list)  # each with its dtype


class Saves(NamedTuple):
    """What an operation saved where no slot of its nodes shows it, or where torch won't check it."""

    region: HooksRegion | None = None
    tensors: tuple[SavedTensor, ...] = ()


@dataclass(eq=False)
class BackwardMark:
    """The mark that a backward leaves on the operations that it runs through."""

    event: events.Backward
    first_use: dict[object, Stack | None]  # where the result of each line and module went first


class Backwards(NamedTuple):
    """The first backward that freed an operation's saved tensors, and the first that retained them."""

    freed: BackwardMark | None = None
    retained: BackwardMark | None = None


NO_ARITHMETIC = Arithmetic()
NO_BACKWARDS = Backwards()


class Op(Provenance):
    """One call of a torch function, a plain layer, a compiled module or a custom Function."""

    has_history = True
    kind = UNSEEN
    module: events.Module | None = None
    serial = 0
    registry: object = None  # masks mean something only to the registry of tensors that gave out their bits
    is_scalar = False
    leaves: tuple[Leaf, ...] = ()  # among its own arguments
    frozen_weights = 0  # the mask of the frozen parameters from which alone an argument was computed
    given_gradient: Provenance | None = None  # an argument without history that was computed from gradients
    entering_cuts: tuple[CutPoint, ...] = ()  # those of its arguments that have no history
    passed_on: tuple[Provenance | None, ...] = ()  # for a Function whose results are just its arguments: theirs
    is_compiled = False  # it is a compiled graph, and `passed_on` has a record for each of its results
    form: tuple[Any, ...] = ()  # all about it that a plan depends on; equal forms share a plan

    # Sequence numbers: its own nodes have those from `first_node` up to, but without, `end_node`.
    first_node = end_node = 0
    oldest_node = 0  # in all that lies below it
    oldest_operand = 0  # just below it

    arithmetic = NO_ARITHMETIC  # by tracking/arithmetic.py
    label: Label | None = None  # by tracking/labels.py
    saves = Saves()  # by tracking/saves.py
    finite: Any = True  # by tracking/finite_values.py; a `readout.Finite`, for a value that may become a term
    backwards = NO_BACKWARDS  # by hooks/backward.py
    observers: tuple[weakref.ref[Any] | None, ...] = ()  # by hooks/attributes.py; its results' hooks and retain_grad
    chosen_name: str = ""  # by subjects.py, for `p.name()`

    @classmethod
    def unseen(cls, node: Node) -> Op:
        """Give a node that was made out of the probe's sight a record without a line, to bear backwards' marks."""
        op = node.metadata[OP] = cls()
        op.form = (type(node),)
        return op

    @classmethod
    def adopted(cls, node: Node, sources: list[Provenance], registry: object) -> Op:
        """Give a node that was made unseen, or under an earlier probe, a record whose masks hold for this one."""
        op = cls()
        earlier = node.metadata.get(OP)
        if earlier is not None:
            arithmetic = earlier.arithmetic._replace(detached_summands=())
            without_masks = {"leaves": (), "entering_cuts": (), "passed_on": (), "gradients": None, "frozen_weights": 0}
            vars(op).update(vars(earlier), arithmetic=arithmetic, severed_mask=0, **without_masks)
        op.registry = registry
        op.form = (op.stack, type(node))
        op.combine(sources)
        node.metadata[OP] = op
        return op

    @classmethod
    def traced(
        cls,
        kind: Kind,
        stack: Stack,
        sources: list[Provenance],
        arithmetic: Arithmetic,
        is_scalar: bool,
        registry: object,
    ) -> Op:
        """Return the record of an operation inside a compiled graph, which has no node of its own."""
        op = cls()
        op.kind, op.stack, op.arithmetic, op.is_scalar, op.registry = kind, stack, arithmetic, is_scalar, registry
        op.combine(sources)
        op.severed_mask = without(op.leaf_mask, reachable_from(sources))
        for source in sources:
            if not isinstance(source, Op):
                op._take(source)
        return op

    def _take(self, source: Provenance) -> None:
        """Note an argument of such an operation that is a leaf, or has no history."""
        self.entering_cuts = merged_cuts(self.entering_cuts, source.cuts)
        parameter = source.nearest_parameter
        if isinstance(source, Leaf):
            self.leaves += (source,)
        elif parameter is not None and source.frozen_mask and source is parameter.while_frozen:
            self.leaves += (parameter,)
        elif isinstance(source, Detached) and source.is_frozen_weight:
            self.frozen_weights |= source.frozen_mask

    def provenance_only(self) -> Op:
        """Return a record that may outlive the graph, as this one must not."""
        op = Op()
        op.combine([self])
        op.stack, op.severed_mask = self.stack, self.severed_mask
        return op

    def place(self, module: events.Module | None, serial: int) -> None:
        """Say where and when such an operation ran."""
        self.module, self.serial = module, serial

    def as_result_of(self, whole: Op, is_scalar: bool) -> Op:
        """Return a copy of such a record for one call of its graph, which `whole` is the record of."""
        op = Op()
        vars(op).update(vars(self), is_scalar=is_scalar, serial=whole.serial, module=whole.module)
        op.first_node, op.end_node, op.oldest_node = whole.first_node, whole.end_node, whole.oldest_node
        op.form = (op.frozen_mask, op.cuts)
        return op

    def give_results_their_own(self, results: Sequence[Op | None]) -> None:
        """This record of a compiled graph then stands for no single value."""
        self.passed_on = tuple(results)
        self.is_compiled = True
        self.is_scalar = False

    def borrow(self, kind: Kind, stack: Stack | None, module: events.Module | None, is_scalar: bool) -> None:
        """Give a record without a line what is known of its counterpart in a recorded iteration."""
        self.kind, self.stack, self.module, self.is_scalar = kind, stack, module, is_scalar
        self.extend_form(stack)

    def extend_form(self, *facts: object) -> None:
        """Have plans tell this operation from one that lacks these facts."""
        self.form += facts

    def add_cuts(self, cuts: tuple[CutPoint, ...]) -> None:
        """Note the cuts of a value that was written into the result through an alias without history."""
        new = tuple(cut for cut in cuts if cut.leaf_mask & ~self.leaf_mask)
        self.cuts = merged_cuts(self.cuts, new)
        self.extend_form(self.cuts)

    def add_number(self, number: Detached) -> None:
        """Note an argument that came from a tensor by way of Python, as `alpha` does after `log_alpha.exp().item()`."""
        self.severed_mask |= number.leaf_mask & ~self.leaf_mask
        self.leaf_mask |= number.leaf_mask
        self.cuts = merged_cuts(self.cuts, number.cuts)
        self.entering_cuts = merged_cuts(self.entering_cuts, number.cuts)
        self.extend_form(self.cuts)

    def of_result(self, number: int) -> Op:
        """Return the record of one result. Only those of a compiled graph have their own."""
        result = self.passed_on[number] if self.is_compiled and self.passed_on else None
        return result if isinstance(result, Op) else self

    @property
    def name(self) -> str:
        return self.kind.name

    @property
    def role(self) -> Role:
        if self.arithmetic.is_reciprocal:
            return Role.OTHER
        return self.kind.role

    @property
    def negates(self) -> bool:
        return self.arithmetic.times_negative or self.kind.stem in ("neg", "negative", "rsub")

    @property
    def is_loss_scaling(self) -> bool:
        """Whether a GradScaler made it."""
        return self.stack is not None and self.stack.passes(TorchPart.GRAD_SCALER)

    def described(self) -> events.Operation | None:
        if self.stack is None:
            return None
        module = self.module.name if self.module else ""
        return events.Operation(self.stack, self.name, module, self.serial)
