"""Where a value came from: the leaves that fed it, and the lines at which it lost its history on the way.

Each leaf has one bit, so a set of leaves is a mask. Provenance passes on where autograd's history doesn't, as through
`detach()` or `no_grad`, and that is how the probe can tell a parameter that was cut off from one that had no part.
"""

from __future__ import annotations

import copy
import functools
import itertools
import operator
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from types import CodeType
from typing import TYPE_CHECKING, Any, NamedTuple

from autograd_probe import events
from autograd_probe.capture.state.masks import without
from autograd_probe.events import Standing
from autograd_probe.source.lines import Stack

if TYPE_CHECKING:
    from torch import UntypedStorage  # noqa: F401 (named in a base class)

MOST_CUTS = 8
MOST_LATER_CUTS = 4
MOST_READINGS = 64

next_serial = itertools.count(1).__next__  # serials put operations, writes, backwards and steps in one order

Readings = dict[events.Reading, int]  # for each, a mask of the leaves whose gradients were read


class CutPoint(NamedTuple):
    """A line at which an ingredient of a value lost its history. The report gets it as an `events.Cut`."""

    kind: str  # as in events.Cut
    stack: Stack | None
    operation: str
    leaf_mask: int  # the leaves that gradient would reach without it
    nearest_parameter: Leaf | None = None
    at: Stack | None = None  # the operation that first went without history, if `stack` only switched grad mode off
    related: tuple[Stack | None, ...] = ()  # the lines that made the tensor that was cut, and its direct operands
    after_backward: bool = False  # a backward had already run through that tensor
    from_many: bool = False  # the operation took a list of tensors
    standing: Standing = Standing.PLAIN
    later: tuple[CutPoint, ...] = ()  # lines that would cut the value again, so that a repair has to change them too


class NonfiniteOrigin(NamedTuple):
    """The operation that first made a value NaN or infinite."""

    operation: events.Operation
    is_nan: bool


class RegisteredHook(NamedTuple):
    """A hook on a gradient, without the function itself, which may hold tensors."""

    name: str
    code: CodeType | None
    stack: Stack | None  # the line that registered it
    runs_after_accumulation: bool = False


class Provenance:
    """What is known of any value. Defaults stand on the class, so that an instance costs only what is set on it."""

    has_history = False
    stack: Stack | None = None  # the line that made it
    leaf_mask = 0  # the leaves that fed it and required grad
    severed_mask = 0  # for a value with a history: those of them to which that history doesn't lead
    frozen_mask = 0  # the parameters that fed it and did not
    nearest_parameter: Leaf | None = None
    cuts: tuple[CutPoint, ...] = ()  # the nearest first
    gradients: Readings | None = None  # the gradients that it was computed from
    nonfinite_origin: NonfiniteOrigin | None = None  # known only with deep=True
    hooks: tuple[RegisteredHook, ...] = ()  # those on its gradient; by tracking/hook_lines.py

    def combine(self, sources: Iterable[Provenance]) -> None:
        """Make this the provenance of a value that was computed from those. It may be among them itself."""
        leaf_mask = frozen_mask = 0
        cuts: tuple[CutPoint, ...] = ()
        nearest = None
        for source in sources:
            leaf_mask |= source.leaf_mask
            frozen_mask |= source.frozen_mask
            nearest = source.nearest_parameter or nearest
            if source.cuts:
                cuts = merged_cuts(cuts, source.cuts)
        self.leaf_mask = leaf_mask
        self.frozen_mask = frozen_mask
        self.cuts = cuts
        self.nearest_parameter = nearest


class Detached(Provenance):
    """A value without history: a tensor that does not require grad, a Python number or an array."""

    is_gradient = False  # it is a `.grad` itself
    is_zero = False  # it was made as zeros, or multiplied by zero
    is_frozen_weight = False  # it is computed from nothing but frozen parameters, as `weight * 0.5` is
    is_weighted = False  # it is a product or a quotient
    constant: Stack | None = None  # it is computed from nothing but the literal made there
    plain_sum: Stack | None = None  # it is a sum of values of unknown origin, last added to there
    variable: str = ""  # for a Python number: what the sum that takes it calls it
    before_weights: tuple[Stack, ...] = ()  # the lines that made it before it was weighted or averaged
    inference_mode: Stack | None = None  # the line that entered inference mode, if it was made in that mode
    alias_of: weakref.ref[Any] | None = None  # the Op of the tensor with a history whose memory it shares
    has_own_version = False  # it is a `.data` alias, whose writes torch doesn't count against the original

    def demoted(self, standing: Standing) -> Detached:
        """Return its provenance as an argument in a place where none of its cuts can have a better standing."""
        if all(cut.standing >= standing for cut in self.cuts):
            return self
        twin = copy.copy(self)
        twin.cuts = demoted(self.cuts, standing)
        return twin


class Leaf(Provenance):
    """A tensor at which gradient can stop. It is its own provenance while it requires grad."""

    has_history = True
    awaits_backward = False  # a graph that no backward has freed uses it
    grad_storage: StorageRecord | None = None  # where its `.grad` lay when the program last fetched that
    cleared_by: object = None  # the mark of the check that has seen it get a gradient that is not zero

    # Its name
    record: events.Parameter | None = None
    module_was_asked = False
    frames_were_searched = False
    is_unsharded = False  # it stands in for a module's parameter during the forward, as FSDP's gathered tensors do
    is_flat_shard = False  # FullyShardedDataParallel has flattened it, so it may be a part of a parameter, or empty

    # What the program did to it
    created: Stack | None = None  # the line that made it require grad
    is_frozen_now = False  # by a line that the probe saw
    frozen_at: Stack | None = None  # the latest time
    first_frozen: events.Change | None = None
    unfrozen: events.Change | None = None
    attached: events.Change | None = None  # to its module
    built_in: events.Module | None = None  # the module in whose forward a layer's constructor made it
    is_loaded = False  # it was given the values of another tensor, as from a checkpoint
    successor: Leaf | None = None  # took its place in the module

    def __init__(self, index: int, tensor_id: int, storage: StorageRecord | None, is_parameter: bool) -> None:
        self.index = index
        self.tensor_id = tensor_id
        self.storage = storage
        self.is_parameter = is_parameter
        self.leaf_mask = 1 << index
        if is_parameter:
            self.nearest_parameter = self

    @functools.cached_property
    def while_frozen(self) -> Detached:
        """Its provenance while it does not require grad."""
        frozen = Detached()
        frozen.frozen_mask = self.leaf_mask
        frozen.is_frozen_weight = True
        frozen.nearest_parameter = self
        return frozen


@dataclass(eq=False)
class Write(events.Write):
    """A write, with what it takes to tell whether it changed a given saved tensor."""

    extent: tuple[int, int] | None = None  # the bytes that it covers, if that is known
    fingerprint: Any = None  # of the storage before it
    address: int | None = None  # it changed only the tensor at this address, by `.data = ...`


class StorageRecord(weakref.ref["UntypedStorage"]):
    """What is known of a storage and the tensors in it. Calling the record gives the storage, while that lives."""

    # A weak reference would compare its storages, and refuse a hash once that has died.
    __hash__, __eq__ = object.__hash__, object.__eq__

    storage_id = 0
    leaves: tuple[Leaf, ...] = ()
    gradients: dict[int, tuple[Leaf, int]] | None = None  # by offset: whose `.grad` lies there, and its length

    provenance: Detached | None = None  # of its tensors without history...
    aliases: dict[int, Detached] | None = None  # ...apart from those at these addresses
    lost_data_alias = False  # one made by `.data` fell out of `aliases`
    lost_cut = False  # one fell out that had passed other cuts than `provenance`

    writes: list[Write] | None = None
    latest_dropped_write = 0  # the serial of the latest write that fell out of `writes`


def reachable_from(sources: Iterable[Provenance]) -> int:
    """Return the mask of the leaves that gradient reaches from these values."""
    reachable = 0
    for source in sources:
        if source.has_history:
            reachable |= without(source.leaf_mask, source.severed_mask)
    return reachable


def demoted(cuts: tuple[CutPoint, ...], standing: Standing) -> tuple[CutPoint, ...]:
    """Return the cuts, each with that standing unless it has a worse one."""
    return tuple(cut if cut.standing >= standing else cut._replace(standing=standing) for cut in cuts)


def cut_again(cuts: tuple[CutPoint, ...], again: CutPoint) -> tuple[CutPoint, ...]:
    """Return the cuts of a value without history that has passed a line which would have cut it too."""
    marked = []
    for cut in cuts:
        has_room = len(cut.later) < MOST_LATER_CUTS and again not in cut.later
        marked.append(cut._replace(later=(*cut.later, again)) if has_room else cut)
    return tuple(marked)


def likeliest_first(cuts: Iterable[CutPoint]) -> list[CutPoint]:
    """Sort by standing. Among equals, any other cut is a likelier fault than a discrete operation such as `argmax`."""
    return sorted(cuts, key=lambda cut: (cut.standing, cut.kind == "discrete"))


def merged_cuts(ours: tuple[CutPoint, ...], theirs: tuple[CutPoint, ...]) -> tuple[CutPoint, ...]:
    """Join two lists of cuts, with one entry for each line, so that state carried through a long run stays small."""
    if ours is theirs or not ours:
        return theirs
    merged = list(ours)
    for cut in theirs:
        for index, known in enumerate(merged):
            if known.stack is cut.stack and known.kind == cut.kind:
                if cut.standing < known.standing or cut.leaf_mask & ~known.leaf_mask:
                    merged[index] = known._replace(
                        leaf_mask=known.leaf_mask | cut.leaf_mask,
                        nearest_parameter=known.nearest_parameter or cut.nearest_parameter,
                        standing=min(known.standing, cut.standing),
                    )
                break
        else:
            merged.append(cut)
    if len(merged) > MOST_CUTS:  # the routing of many layers must not crowd out a real cut
        merged.sort(key=lambda cut: cut.standing is Standing.MOOT)
    return tuple(merged[:MOST_CUTS])


def may_have_lost_cuts(cuts: tuple[CutPoint, ...]) -> bool:
    """Whether `merged_cuts` may have dropped a real cut. It drops the moot ones first."""
    return len(cuts) >= MOST_CUTS and all(cut.standing is not Standing.MOOT for cut in cuts)


def merged_gradients(ours: Readings | None, theirs: Readings) -> Readings:
    """Join two sets of readings.

    A later backward over a graph of the same form stands for an earlier one, so that a running average stays small.
    """
    if ours is None or ours is theirs:
        return theirs
    merged = dict(ours)
    for reading, mask in theirs.items():
        merged[reading] = merged.get(reading, 0) | mask
    latest_first: list[tuple[events.Reading, int]] = []
    covered: dict[object, int] = {}  # for each form of graph, the leaves for which a later reading has been kept
    for reading in sorted(merged, key=operator.attrgetter("serial"), reverse=True):
        mask = merged[reading]
        already = covered.get(reading.flow, 0)
        if mask & ~already:
            covered[reading.flow] = already | mask
            latest_first.append((reading, mask))
    return dict(reversed(latest_first[:MOST_READINGS]))
