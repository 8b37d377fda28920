"""The things that events speak of: modules, parameters, terms, cuts, and what a graph says about them."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field

from autograd_probe.source.lines import Stack


@dataclass(eq=False, repr=False)
class Module:
    name: str
    type: str
    parent: Module | None = None
    children: list[Module] = field(default_factory=list)
    parameters: list[Parameter] = field(default_factory=list)
    is_container: bool = False  # a ModuleList or ModuleDict
    registered: bool = True  # False if its parent holds it in a plain list or dict
    attached: Change | None = None
    spelled: str = ""  # for an outermost module: as the code writes it, if that differs, as self.net does
    is_beyond_search: bool = False  # its name is a stand-in, and the search for a better one met a cap

    @property
    def root(self) -> Module:
        return self.parent.root if self.parent else self

    def lineage(self) -> list[Module]:
        """Itself, then the modules above it."""
        return [self, *self.parent.lineage()] if self.parent else [self]

    def all_parameters(self) -> list[Parameter]:
        return [*self.parameters, *(p for child in self.children for p in child.all_parameters())]


@dataclass(eq=False, repr=False)
class Parameter:
    """A leaf tensor. A new tensor under an old name takes over the record."""

    name: str
    module: Module | None = None
    shape: tuple[int, ...] = ()
    required_grad: bool | None = None  # when it got its name
    is_input: bool = False  # neither an nn.Parameter nor updated, so far
    anonymous: bool = False  # the user's code has no name for it
    is_beyond_search: bool = False
    owners: list[Optimizer] = field(default_factory=list)
    attached: Change | None = None
    frozen: Change | None = None  # the first time
    unfrozen: Change | None = None
    successor: Parameter | None = None  # took its place in the module

    def lineage(self) -> list[Module]:
        """The modules that hold it, the nearest first."""
        return self.module.lineage() if self.module else []


@dataclass(eq=False, repr=False)
class Optimizer:
    name: str
    type: str
    parameters: list[Parameter] = field(default_factory=list)
    built: Change | None = None  # None if that was before the block
    spelled: str = ""
    is_inner: bool = False  # it steps only inside another optimizer's step, or only by way of one inside its own
    is_beyond_search: bool = False


@dataclass(eq=False)
class Change:
    """Where and when something happened. Serials count up through the process."""

    stack: Stack
    serial: int


@dataclass(eq=False)
class Operation:
    stack: Stack
    name: str
    module: str = ""
    serial: int = 0


class Standing(enum.IntEnum):
    """What became of a value after its cut. The lower this is, the likelier is that cut the one to change."""

    PLAIN = 0
    SHIFTED = 1  # it was added to data or subtracted from data, as a bootstrap target or a baseline is
    TARGET = 2  # a criterion took it as its target or its weights
    BEHIND = 3  # a later line cut the same path again
    MOOT = 4  # no gradient would flow without the cut either: the value only chose, or was taken after its backward


@dataclass(eq=False)
class Cut:
    """Where a value lost its history."""

    # detach, data, number, numpy, rewrap, copy, discrete, collective, grad, grad-mode, function, frozen, constant, sum
    kind: str
    stack: Stack | None  # None if the cause lies before the block
    operation: str
    sources: Sequence[Parameter] = ()  # what the value had been computed from
    at: Stack | None = None  # the operation that first went without history, where that is another line
    from_many: bool = False  # the operation took a list of tensors
    standing: Standing = Standing.PLAIN
    later: Sequence[Cut] = ()  # lines that would cut the value again; of kind "call" where that is a plain function


@dataclass(eq=False)
class Write:
    """Writes to one storage by one line, which took its version from `before` to `after`."""

    stack: Stack
    operation: str
    serial: int
    before: int
    after: int
    tracked: bool = True  # torch's version counter saw it
    module: str = ""
    optimizer: Optimizer | None = None
    thread: str = ""  # if not the one that entered the block
    in_backward: bool = False
    through_view: bool = False
    has_plain_form: bool = False  # as add_ has add

    @property
    def is_clip(self) -> bool:
        return self.operation in ("clip_grad_norm_", "clip_grad_value_")


@dataclass(eq=False, repr=False)
class Term:
    name: str
    stack: Stack | None
    parts: list[Term] = field(default_factory=list)
    parent: Term | None = None
    aliases: list[str] = field(default_factory=list)  # other names of the same value
    spelled: str = ""  # an expression that gives it where backward is called, if there is one
    summand: str = ""  # the same with its sign and weight, as a single number; empty if that is not certain
    subtracted: bool = False  # from its parent
    by_function: bool = False  # it is named after the function that returned it
    scaled: bool = False  # by a gradient scaler
    zero: bool = False
    cuts: Sequence[Cut] = ()  # if it has no history at all: the lines that took it, the likeliest fault first
    offset: bool = False  # it has none on purpose, as in a straight-through estimator
    baseline: bool = False  # it has none and is plainly subtracted, which may be on purpose

    def family(self) -> list[Term]:
        """Itself and all below it, parents first."""
        found = [self]
        for term in found:
            found += term.parts
        return found


@dataclass(eq=False)
class Share:
    """Parameters that stand in the same relation to the same terms."""

    state: str  # reached, or a state of the report that the graph alone decides
    terms: Sequence[Term]  # the finest; or the sum above them, if it is unknown which of them the gradient came from
    parameters: Sequence[Parameter]
    cut: Cut | None = None
    reason: str = ""  # for the state unknown: why these terms were not followed there, and how to find out


@dataclass(eq=False)
class Link:
    """Gradient goes from one layer (a module that holds parameters, or a bare parameter) to the next."""

    source: Module | Parameter | None
    target: Module | Parameter
    terms: Sequence[Term]
    cut: Cut | None = None


@dataclass(eq=False)
class Flow:
    """What a backward's graph says. Backwards over graphs of the same form share one."""

    roots: Sequence[Term]
    shares: list[Share] = field(default_factory=list)
    links: list[Link] = field(default_factory=list)
    weights: Sequence[Parameter] = ()  # those that only weigh terms
    criteria: Sequence[Stack] = ()  # the operations in it that may be losses, as in `Criterion`
    moot_cuts: list[Cut] = field(default_factory=list)  # where parameters that it doesn't reach were last of use to it
    models: Sequence[Module] = ()  # the outermost modules that it runs through, in that order
    given_zeros: Sequence[Parameter] = ()  # no term reaches them, yet a compiled backward fills their `.grad`
    limits: list[str] = field(default_factory=list)
    if_interrupted: Sequence[Share] = ()  # what only nested backwards can tell, and stays unknown if those don't run


@dataclass(eq=False)
class Reading:
    """The gradients as they stood after one backward. Values computed from them point here."""

    stack: Stack | None = None
    flow: Flow | None = None
    serial: int = 0
