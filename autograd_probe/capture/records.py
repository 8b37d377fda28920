"""What capture remembers about values, operations, leaves and storages. None of it keeps a user's tensor alive."""

from __future__ import annotations

import functools
import itertools
import operator
import weakref
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from autograd_probe import events
from autograd_probe.capture.forward.functions import OTHER
from autograd_probe.source.lines import Stack

if TYPE_CHECKING:
    from torch import Tensor, UntypedStorage  # noqa: F401 (named in a base class)

OP = "autograd_probe"  # the key of an operation's record in the metadata of its nodes

MOST_CUTS = 8
MOST_READINGS = 64

next_serial = itertools.count(1).__next__

Readings = dict[events.Reading, int]  # for each, a mask of the leaves whose gradients were read


class Taint(NamedTuple):
    """A cut that a value's ingredients have passed."""

    kind: str
    stack: Stack | None
    operation: str
    fed: int  # the leaves behind it
    last: Leaf | None = None  # the nearest of them
    at: Stack | None = None
    related: tuple[Stack | None, ...] = ()  # made the tensor that was cut, or its direct operands
    spent: bool = False  # a backward had already run through that tensor
    from_many: bool = False


class Trace:
    """Where a value came from."""

    fed = 0  # the leaves that required grad
    frozen = 0  # the parameters that did not
    cuts: tuple[Taint, ...] = ()  # nearest first
    last: Leaf | None = None
    gradients: Readings | None = None  # those that it was computed from
    is_gradient = False  # it is a `.grad` itself
    stack: Stack | None = None
    constant: Stack | None = None  # it is computed from nothing but the literal made there
    zero = False
    weighted = False  # it is a product or a quotient
    variable: str = ""  # for a Python number: what the sum that takes it calls it
    before_weights: tuple[Stack, ...] = ()  # made it before it was weighted or averaged
    inference: Stack | None = None  # the line that entered inference mode, if it was made in that mode
    alias_of: weakref.ref[Op] | None = None  # made the tensor with a history whose memory it shares
    own_counter = False  # a `.data` alias, whose writes torch doesn't see
    origin: tuple[events.Operation, bool] | None = None  # with deep=True: what made it non-finite, and whether NaN
    has_history = False


class Leaf(Trace):
    """A tensor that gradient can stop at. It serves as its own trace while it requires grad."""

    has_history = True
    record: events.Parameter | None = None
    searched = False  # the running module has been asked for its name
    sought = False  # the frames have been searched for it
    twin = False  # it stands in for a module's parameter, as FSDP's unsharded tensors do
    pending = False  # a graph that no backward has freed uses it
    frozen_at: Stack | None = None
    first_frozen: events.Change | None = None
    unfrozen: events.Change | None = None
    attached: events.Change | None = None
    successor: Leaf | None = None
    gradient: Stored | None = None  # where its `.grad` lay when last fetched

    def __init__(self, index: int, key: int, storage: Stored | None, is_parameter: bool) -> None:
        self.index, self.key, self.storage, self.is_parameter = index, key, storage, is_parameter
        self.fed = 1 << index
        self.last = self if is_parameter else None

    @functools.cached_property
    def while_frozen(self) -> Trace:
        trace = Trace()
        trace.frozen, trace.last = self.fed, self
        return trace


class Op(Trace):
    """One call of a torch function. It lives in the metadata of the nodes that it made."""

    has_history = True
    kind = OTHER
    module: events.Module | None = None
    serial = 0
    owner: object = None  # masks mean something only to the recorder that made them
    first = last_node = 0  # its range of sequence numbers
    oldest = earliest_operand = 0  # the first of these in all that lies below it, and just below it
    leaves: tuple[Leaf, ...] = ()  # among its own arguments
    entering: tuple[Taint, ...] = ()  # the cuts of arguments that have no history
    scalar = False
    finite: bool | Tensor = True  # on an accelerator, a number of the probe's own that is finite if the result was
    form: tuple[Any, ...] = ()  # all that a flow's plan depends on
    dead: tuple[tuple[Trace, bool], ...] = ()  # summands that lost their history, and whether each is subtracted
    has_negative_factor = False
    slot: int | None = None
    to_itself = False  # as in the assignment that ends `v[0] *= 2`
    chosen: str = ""  # by p.name()
    label: tuple[str, bool] | None = None  # the key or slot under which a container held it, and whether a key
    freed: Mark | None = None  # by the first backward that did
    retained: Mark | None = None
    watchers: tuple[weakref.ref[Any] | None, ...] = ()  # gradient hooks on its results, and results that retain theirs
    passed: tuple[Trace | None, ...] = ()  # for a Function whose results are just its arguments: their traces
    region: Region | None = None
    kept: tuple[Kept, ...] = ()  # saves that no slot shows, or that torch won't check

    @property
    def name(self) -> str:
        return self.kind.name

    @property
    def negates(self) -> bool:
        return self.has_negative_factor or self.kind.stem in ("neg", "negative", "rsub")

    @property
    def is_scaling(self) -> bool:
        """Whether a gradient scaler made it."""
        return self.stack is not None and self.stack.passes("grad_scaler.py")

    def described(self) -> events.Operation | None:
        module = self.module.name if self.module else ""
        return events.Operation(self.stack, self.name, module, self.serial) if self.stack else None


@dataclass(eq=False)
class Mark:
    """Left on the operations that a backward ran through. It dies with their graph."""

    event: events.Backward
    first_use: dict[object, Stack | None]  # where the result of each line and module went first


class Kept(NamedTuple):
    """A tensor as it was when something saved it."""

    storage: Stored
    version: int
    shape: tuple[int, ...]
    extent: tuple[int, int] | None
    address: int
    fingerprint: object = None
    place: object = None  # its offset, shape and strides, which tell apart tensors that have no extent
    inside: bool = False  # it was made in the checkpoint that saved it


@dataclass(eq=False)
class Region:
    """A stretch of the forward under someone's saved-tensor hooks."""

    kind: str  # checkpoint, recomputation or hooks
    stack: Stack
    module: str
    serial: int
    outer: Region | None
    inputs: tuple[Kept, ...] = ()
    selective: bool = False
    foreign: bool = False  # the hooks are not torch's own
    saves: list[tuple[events.Operation, Kept, str]] = field(default_factory=list)  # with the dtype


@dataclass(eq=False)
class Write(events.Write):
    extent: tuple[int, int] | None = None  # the bytes that it covers, if that is known
    fingerprint: object = None  # of the storage before it
    address: int | None = None  # it changed only this tensor, by `.data = ...`


class Stored(weakref.ref["UntypedStorage"]):
    """A storage's record, which is also a weak reference to it."""

    key = 0
    trace: Trace | None = None  # of its tensors without history...
    aliases: dict[int, Trace] | None = None  # ...apart from these
    lost_data_alias = False  # one made by `.data` fell out of `aliases`
    lost_origin = False  # one did that had passed other cuts than `trace`
    leaves: tuple[Leaf, ...] = ()
    gradients: dict[int, tuple[Leaf, int]] | None = None  # by offset: whose `.grad` lies there, and its length
    writes: list[Write] | None = None
    dropped = 0  # the serial of the latest write that fell out of `writes`


def merged_cuts(ours: tuple[Taint, ...], theirs: tuple[Taint, ...]) -> tuple[Taint, ...]:
    """One entry for each line, so that state carried through a long run stays small."""
    if ours is theirs or not ours:
        return theirs
    merged = list(ours)
    for taint in theirs:
        for index, known in enumerate(merged):
            if known.stack is taint.stack and known.kind == taint.kind:
                if taint.fed & ~known.fed:
                    merged[index] = known._replace(fed=known.fed | taint.fed, last=known.last or taint.last)
                break
        else:
            merged.append(taint)
    return tuple(merged[:MOST_CUTS])


def merged_gradients(ours: Readings | None, theirs: Readings) -> Readings:
    """A later backward over a graph of the same form stands for an earlier, so that a running average stays small."""
    if ours is None or ours is theirs:
        return theirs
    merged = dict(ours)
    for reading, mask in theirs.items():
        merged[reading] = merged.get(reading, 0) | mask
    kept: list[tuple[events.Reading, int]] = []
    covered: dict[object, int] = {}
    for reading in sorted(merged, key=operator.attrgetter("serial"), reverse=True):
        if merged[reading] & ~covered.get(reading.flow, 0):
            covered[reading.flow] = covered.get(reading.flow, 0) | merged[reading]
            kept.append((reading, merged[reading]))
    return dict(reversed(kept[:MOST_READINGS]))


def combine(into: Trace, traces: list[Trace]) -> None:
    fed = frozen = 0
    cuts: tuple[Taint, ...] = ()
    last = None
    for trace in traces:
        fed |= trace.fed
        frozen |= trace.frozen
        last = trace.last or last
        if trace.cuts:
            cuts = merged_cuts(cuts, trace.cuts)
    into.fed, into.frozen, into.cuts, into.last = fed, frozen, cuts, last
