"""Torch has raised. A sink answers a failure with the note for its exception."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from autograd_probe.events.subjects import Change, Cut, Module, Operation, Optimizer, Parameter, Term, Write
from autograd_probe.events.training import Backward, Saved
from autograd_probe.source.lines import Stack
from autograd_probe.source.structures import Holding


@dataclass(eq=False)
class Failure:
    stack: Stack
    interrupted: Backward | None = field(default=None, kw_only=True)


@dataclass(eq=False)
class Reuse:
    """A new operation that hangs on a graph through which an earlier backward ran."""

    earlier: Backward
    link: Operation | None  # None if the same loss was used again
    maker: Operation | None  # made the tensor that both graphs share
    first_use: Stack | None  # where the earlier graph used that tensor
    names: Sequence[str]  # variables that hold it now
    recurs: bool  # the maker's line is in the new graph too
    below: Sequence[Parameter]  # what lies behind the tensor
    uses: Sequence[Stack]  # all the operations that take a tensor of the earlier graph
    holdings: Sequence[Holding]  # what holds those tensors now
    carriers: Sequence[Holding]  # what holds their successors, which the next iteration would take
    own_parameters: Sequence[Parameter]  # those that the new graph reaches without the earlier one
    dependent_terms: Sequence[Term]  # those that reach nothing without it
    earlier_parameters: Sequence[Parameter]  # those that the earlier graph reaches without what the two share


@dataclass(eq=False)
class Spoiled(Failure):
    backward: Backward
    saved: Saved
    version: int
    write: Write | None
    dropped: bool  # the write is older than the records that are kept
    terms: Sequence[Term]
    route: Sequence[Operation]  # from the loss to the operation that saved it
    models: Sequence[Module]
    safe: Sequence[Parameter]  # reachable without any spoiled node
    reuse: Reuse | None
    forward: Sequence[Operation] = ()  # all that the backward runs through, in the order in which it ran


@dataclass(eq=False)
class SpoiledInCompile(Failure):
    """A graph changes a tensor that it has saved itself, so torch.compile can't build its backward."""

    saved: Saved
    write: Write


@dataclass(eq=False)
class Freed(Failure):
    backward: Backward
    operation: Operation | None  # whose saved tensors are gone
    reuse: Reuse | None  # None if the earlier backward ran unseen
    terms: Sequence[Term]
    route: Sequence[Operation]
    parameters: Sequence[Parameter]  # those that the freed operations took
    next_error: tuple[Saved, Write] | None  # what retain_graph=True would run into
    forward: Sequence[Operation] = ()  # all that the backward runs through, in the order in which it ran


@dataclass(eq=False)
class NoHistory(Failure):
    name: str
    cuts: Sequence[Cut]
    is_input: bool = False  # it is grad()'s input, not the loss, that does not require grad
    observer: str = ""  # it is no loss either, but was refused by this method: register_hook or retain_grad
    frozen: Sequence[Parameter] = ()  # if it is a parameter itself: all those of the call that are frozen


@dataclass(eq=False)
class NothingToTrain(Failure):
    """An optimizer got no parameters, since all those that it was meant for are frozen."""

    cut: Cut


@dataclass(eq=False)
class UnusedInput(Failure):
    backward: Backward
    names: Sequence[str]
    parameters: Sequence[Parameter]
    cuts: Sequence[Cut]
    derived: Operation | None  # made the input, from something that the output does depend on
    seen: bool  # the output's forward ran inside the block


@dataclass(eq=False)
class InferenceTensor(Failure):
    operation: Operation
    name: str
    shape: Sequence[int]
    created: Stack | None
    mode: Stack | None  # where inference mode was entered


@dataclass(eq=False)
class ScalerFailed(Failure):
    method: str
    calls: Mapping[str, Change]  # the latest update, and since then the unscale_ and step for that optimizer
    loss_was_scaled: bool  # by some scaler, in the latest backward
    kind: str = ""  # closure, not-scaled, after-step, unscaled-twice or -early, float16, frozen, no-gradients, no-step
    optimizer: Optimizer | None = None
    parameters: Sequence[Parameter] = ()  # those in float16
    created: Stack | None = None  # cast or froze the parameters, or made the one plain leaf that the loss reached


@dataclass(eq=False)
class CheckpointMismatch(Failure):
    operation: Operation | None
    recomputed: Operation | None
    before: str  # shape and type, or how many tensors
    after: str


@dataclass(eq=False)
class DdpUnused(Failure):
    model: Module
    parameters: Sequence[Parameter]
    outputs: Sequence[tuple[str, Operation | None]]  # those that depend on them, and that no backward reached
    backward: Stack | None


@dataclass(eq=False)
class DdpMarkedTwice(Failure):
    model: Module
    parameters: Sequence[Parameter]
    backwards: Sequence[tuple[Stack, Operation | None]]  # with the checkpoint, for a nested one
    outside_use: Operation | None = None  # instead of two backwards: the forward did not use them, and this did
