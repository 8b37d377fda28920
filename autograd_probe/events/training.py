"""What happens in a training step, and what of it the probe could not see."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from autograd_probe.events.subjects import Flow, Module, Operation, Optimizer, Parameter, Reading, Share, Write
from autograd_probe.source.lines import Stack


@dataclass(eq=False)
class Forward:
    module: Module
    stack: Stack
    serial: int


@dataclass(eq=False)
class Backward:
    """A call of backward() or grad() begins."""

    stack: Stack
    serial: int
    flow: Flow
    accumulates: bool  # False for grad()
    retains: bool
    reading: Reading
    watched: bool = False  # hooks or retain_grad see its gradients
    outer: Backward | None = None  # it runs inside that one, as a reentrant checkpoint's does
    begun_at: Stack | None = None  # if it is passed the gradient of an earlier backward: the line of the first


@dataclass(eq=False)
class Deposited:
    backward: Backward
    share: Share
    parameters: Sequence[Parameter]
    synced: bool | None = None  # whether DistributedDataParallel averages it; None without DDP


@dataclass(eq=False)
class DdpBackward:
    """A backward is about to reach a DistributedDataParallel model."""

    model: Module
    serial: int  # of the outermost backward
    obstacle: str  # why DDP won't average it: no-sync, bypassed or repeated; empty if it will, or if that is unknown
    cause: Stack | None  # the forward under no_sync, the call past the wrapper, or the earlier backward


@dataclass(eq=False)
class ReducedByHand:
    """The program itself passed gradients to a collective."""


@dataclass(eq=False)
class Digest:
    """The weights that this rank has whole, as they were at the start of an iteration."""

    iteration: int
    weights: dict[Parameter, tuple[float, int]]  # the norm of each, and a checksum of its bits


@dataclass(eq=False)
class Cleared:
    parameters: Sequence[Parameter]
    stack: Stack | None  # None if it happened unseen
    subject: Module | Optimizer | None = None


@dataclass(eq=False)
class Clipped:
    """`clip_grad_norm_` or one of its kin is called, with a bound that means something."""

    stack: Stack
    function: str
    bound: float  # NaN if it is a tensor
    parameters: list[Parameter] = field(default_factory=list)  # those that it is given, apart from frozen ones
    found: list[Parameter] = field(default_factory=list)  # those among them that have a `.grad`
    were_applied: bool = False  # a step has already applied all of those gradients
    follows_gap: bool = False  # no backward has been seen since recording began or went on
    lack: str = ""  # why it got no parameter: a spent iterator, an empty one, or values in their place


@dataclass(eq=False)
class Unscaled:
    """A GradScaler divides gradients by its scale. This comes only if something has been clipped since the backward."""

    stack: Stack
    parameters: Sequence[Parameter]
    scale: float
    is_known_to_program: bool  # it has asked for the scale
    is_in_step: bool  # the program did not call `unscale_` itself


@dataclass(eq=False)
class Read:
    """The values of these parameters' gradients were used."""

    parameters: Sequence[Parameter]
    reading: Reading


Ingredients = Sequence[tuple[Reading, Sequence[Parameter]]]


@dataclass(eq=False)
class Assigned:
    """A `.grad` got a value computed from these gradients; with none, its origin is unknown."""

    parameter: Parameter
    ingredients: Ingredients
    adds: bool = False


@dataclass(eq=False)
class Step:
    optimizer: Optimizer
    stack: Stack
    serial: int
    parameters: Sequence[Parameter]  # those with a gradient
    waiting: Sequence[Parameter] = ()  # those that require one and have none
    idle_frozen: Sequence[Parameter] = ()  # those that are frozen, and have had no new gradient since their last step
    skipped: bool = False
    scale: float | None = None  # the scaler's, if it skipped the step
    rate: float = 0.0  # if it is sampled: the highest learning rate of its groups, or NaN if that is unknown
    again: bool = False  # a further evaluation of the same step's closure
    elsewhere: Sequence[Parameter] = ()  # it applies their gradient too, in a flat parameter or on another rank


@dataclass(eq=False)
class UnrecordedStep:
    """A step ran while `steps="auto"` was asleep."""

    step: Step


@dataclass(eq=False)
class Form:
    """All that is known of any backward under `steps="auto"`, recorded or not."""

    stack: Stack
    size: int  # how many nodes its thread has made since the previous backward


@dataclass(eq=False)
class HandUpdate:
    parameter: Parameter
    ingredients: Ingredients
    stack: Stack
    serial: int
    skipped = False  # unlike a step, never


@dataclass(eq=False)
class Overwritten:
    """A parameter was changed, though not by a step, to a value computed from `sources`."""

    parameter: Parameter
    sources: Sequence[Parameter]


@dataclass(eq=False)
class Introduced:
    """Something got its name."""

    subject: Module | Optimizer


@dataclass(eq=False)
class Saved:
    """A tensor that an operation kept for its backward."""

    operation: Operation | None  # None if it ran unseen
    shape: Sequence[int]
    version: int
    slot: str = ""  # torch's name for it, such as result or weight
    node: str = ""
    parameter: Parameter | None = None
    name: str = ""  # of a buffer or a variable that holds it
    is_buffer: bool = False
    alike: Sequence[Stack] = ()  # other operations whose saved results the same line changed, as a loop would

    @property
    def is_result(self) -> bool:
        return self.slot.startswith("result")


@dataclass(eq=False)
class UntrackedWrite:
    backward: Backward
    saved: Saved
    write: Write | None
    hidden_by: str = ""  # checkpoint or hooks, where these switched torch's check off


@dataclass(eq=False)
class Criterion:
    """One of torch's loss functions made a result with a history, for the first time at this line."""

    operation: Operation
    sources: Sequence[Parameter] = ()  # what its gradient would reach
    by_hand: bool = False  # it is no loss function, but a reduction that looks like one, as `error.abs().mean()` does
    is_scalar: bool = True


@dataclass(eq=False)
class Forgotten:
    """What these gradients hold is no longer known."""

    parameters: Sequence[Parameter]


@dataclass(eq=False)
class NotFollowed:
    """Gradient may get to these parameters, or be used or cleared there, unseen. This holds for every loss."""

    parameters: Sequence[Parameter]
    reason: str  # it goes on after "not followed: ", and ends with the way to find out, if there is one


@dataclass(eq=False)
class SteppedElsewhere:
    """These parameters have no optimizer, but are trained out of sight. Which losses reach them is still known."""

    parameters: Sequence[Parameter]
    reason: str  # as for `NotFollowed`


@dataclass(eq=False)
class Interrupted:
    """An exception ended a step. This comes for any exception, and before the `Failure` of one that is understood."""

    exception: str  # the name of its type
    backward: Backward | None = None  # the one that raised it, if its graph had been read
    ends_block: bool = False


@dataclass(eq=False)
class Limit:
    text: str


@dataclass(eq=False)
class Fault:
    """The probe itself failed."""

    text: str
