"""What the checks on values saw."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from autograd_probe.events.subjects import Flow, Module, Operation, Optimizer, Parameter, Term
from autograd_probe.events.training import Backward, HandUpdate, Step
from autograd_probe.source.lines import Stack


@dataclass(eq=False)
class NonfiniteLoss:
    terms: Sequence[Term]
    stack: Stack | None  # of the backward, if there was one
    origin: Operation | None
    serial: int  # when that was; on a device, the event comes later


@dataclass(eq=False)
class UnrecordedNanLoss:
    stack: Stack  # of the backward
    iteration: int


@dataclass(eq=False)
class NonfiniteGradient:
    """An update met gradients that are not finite. This follows the update's own event, on a device by up to a step."""

    update: Step | HandUpdate
    parameters: Sequence[Parameter]
    origin: Operation | None
    node: str  # the origin's backward function
    unrecorded_iteration: int | None = None  # if the step was an `UnrecordedStep`
    other_rank: str = ""  # how well it is known to have come from one: seen, probable or possible; empty if it has not


@dataclass(eq=False)
class Observation:
    """What a check on values saw at a line. It goes to the `observe` of the rule with that code, and to no other."""

    code: str
    stack: Stack
    parameters: Sequence[Parameter]
    optimizer: Optimizer | None = None
    details: Mapping[str, float | str] = field(default_factory=dict)  # the check and its rule agree on the keys


class Killer(enum.Enum):
    """Why an operation's backward got a gradient and handed on zeros."""

    OPENING = enum.auto()  # the factor beside it is zero, but gets a gradient itself
    MASK = enum.auto()  # a constant factor of zero, a selection or a hook left it out
    STEPWISE = enum.auto()
    RANDOM = enum.auto()
    SINGLE = enum.auto()  # it normalises over one element
    DEAD = enum.auto()
    CLAMPED = enum.auto()
    SATURATED = enum.auto()
    UNDERFLOW = enum.auto()
    FACTORS = enum.auto()  # both are zero
    CANCELLED = enum.auto()
    DROPPED = enum.auto()
    FLAT = enum.auto()  # any other operation whose slope was zero
    HIDDEN = enum.auto()  # in compiled code


@dataclass(eq=False)
class ZeroCause:
    killer: Killer
    operation: Operation | None
    node: str = ""  # the name of its backward function; empty for a custom Function
    shape: Sequence[int] = ()  # of its input
    is_in_loss: bool = False  # only sums and weights lie between it and the loss
    is_indirect: bool = False  # the parameter comes after it, and is multiplied by the zeros that it made

    def rank(self) -> tuple[bool, ...]:
        """Of the causes on several paths, the lowest counts. A path that may yet open outweighs those that are shut."""
        return self.killer is not Killer.OPENING, self.killer is Killer.MASK, self.is_indirect, self.is_in_loss


@dataclass(eq=False)
class GradientsChecked:
    """These gradients were looked at for zeros: the whole `.grad`, or with measure=True one term's part of it."""

    iteration: int
    zero: Sequence[Parameter]
    nonzero: Sequence[Parameter]
    unread: Sequence[Parameter] = ()  # unreadable, or zero only in this rank's shard
    term: Term | None = None


@dataclass(eq=False)
class ZerosTraced:
    iteration: int
    causes: Mapping[Parameter, ZeroCause]  # it holds only for those whose gradient is zero
    term: Term | None = None


@dataclass(eq=False)
class Measured:
    flow: Flow
    norms: dict[Term, dict[Parameter, float]]
    dots: list[tuple[Term, Term, dict[Parameter, float]]]
    obstacle: str = ""  # why nothing was measured
    dots_of_sums: list[tuple[Term, Term, dict[Parameter, float]]] = field(default_factory=list)  # of terms with parts


@dataclass(eq=False)
class Sample:
    """What was read around an update in a sampled iteration. It follows the update, on a device by up to a step."""

    update: Step | HandUpdate
    losses: Mapping[Term, float]  # the weighted values, summed over the backwards since the previous update
    parameters: Sequence[Parameter]
    gradients: Sequence[float | None]  # for each parameter: the norm, or None if it can't be read
    sizes: Sequence[float | None]  # likewise, the norm of its weights...
    changes: Sequence[float | None]  # ...and of their change; it has both or neither


@dataclass(eq=False)
class Unchanged:
    """A step left these weights' bits as they were, although they had a gradient."""

    parameter: Parameter
    rate: float  # the learning rate of its group; NaN if that is not a number
    dtype: str
    is_coarse: bool  # the dtype has fewer than 32 bits
    is_noise: bool  # its gradient is within rounding of zero, beside those of the rest of its layer


@dataclass(eq=False)
class WeightsChecked:
    step: Step
    changed: Sequence[Parameter]
    unchanged: Sequence[Unchanged]
    is_torchs: bool = True  # someone else's optimizer may collect its updates, and apply them later


@dataclass(eq=False)
class NonfiniteUpdate:
    """A step was seen to make finite weights non-finite, from finite gradients."""

    step: Step
    parameters: Sequence[Parameter]
    dtype: str


@dataclass(eq=False)
class NonfiniteWeights:
    """A loss is not finite, and neither were these weights when its backward began."""

    backward: Backward
    parameters: Sequence[Parameter]


@dataclass(eq=False)
class FrozenChanged:
    step: Step
    parameters: Sequence[Parameter]
    has_old_gradient: bool  # otherwise `.grad` holds zeros, and the change came from momentum or decay
    frozen: Stack | None


@dataclass(eq=False)
class StaleCast:
    """A forward took autocast's copy of weights that a step has changed since the copy was made."""

    step: Step
    parameters: Sequence[Parameter]
    mode: Stack | None  # entered the outermost autocast block


@dataclass(eq=False)
class SuspectLoss:
    """An operation that may be a loss took probabilities for logits, or compared all pairs of two batches."""

    loss: Operation
    origin: Operation
    column: int | None = None  # for all pairs: which of the origin's two operands is the column
    length: int = 0


@dataclass(eq=False)
class Stray:
    """A weight that the holder's `parameters()` leaves out."""

    parameter: Parameter
    # plain: it is no nn.Parameter; derived: the holder has only a value made of it; rebuilt: a forward builds it
    kind: str
    holder: Module
    stack: Stack | None  # where that happened


@dataclass(eq=False)
class Untrained:
    """These parameters have no optimizer, are in training mode, and were not seen to be loaded."""

    parameters: Mapping[Parameter, bool]  # for each, whether it was seen to be built, so that no loading was missed
