"""The records of an operation, a backward and a step while they run. They hold tensors, so none is kept afterwards."""

from __future__ import annotations

from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from autograd_probe import events
from autograd_probe.capture.internals.functions import Kind, Role
from autograd_probe.capture.internals.nodes import EngineArguments, running_node
from autograd_probe.capture.state.deposits import Deposits
from autograd_probe.capture.state.graph import Graph
from autograd_probe.capture.state.op import BackwardMark, HooksRegion
from autograd_probe.capture.state.plan import Plan
from autograd_probe.capture.state.provenance import Leaf, Provenance, StorageRecord
from autograd_probe.source.lines import Stack

# What switched grad mode off, the innermost last: the kind of cut that this makes, and its line
GradOff = tuple[tuple[str, Stack | None], ...]
Versions = list[tuple[Tensor, StorageRecord, int]]  # tensors as they were before code that may write to them


class RunningOp:
    """A call of a torch function. Only the first five attributes are set for a function whose role is SPECIAL."""

    __slots__ = ("kind", "stack", "frame", "args", "before", "inputs", "sources", "versions", "first_node")
    inputs: list[Tensor]
    sources: list[Provenance]  # of those inputs of which anything is known
    versions: list[int] | None  # of the inputs, unless the function is known to write to none
    first_node: int  # the sequence number that its first node will get

    def __init__(self, kind: Kind, stack: Stack, frame: FrameType, args: tuple[Any, ...]) -> None:
        self.kind = kind
        self.stack = stack
        self.frame = frame
        self.args = args
        self.before: Any = None  # what a special function, or a write that torch won't count, needs to know afterwards

    def assigns_all(self) -> bool:
        """Whether it is `x[:] = ...` or `x[...] = ...`."""
        if self.kind.role is not Role.ASSIGN:
            return False
        index = self.args[1]
        return index is Ellipsis or (isinstance(index, slice) and index.start is index.stop is index.step is None)


@dataclass(eq=False)
class RunningBackward:
    """A call of backward() or grad()."""

    stack: Stack
    arguments: EngineArguments
    outer: RunningBackward | None  # it runs inside that one, as a reentrant checkpoint's does
    caller: dict[str, Any]  # the state of the thread that called it, as it was before

    # These are set once the graph has been read, as it has whenever a check is called before or after a backward.
    is_read: bool = False
    graph: Graph = field(init=False)
    leaves: list[Leaf] = field(init=False)  # one for each of the graph's variables
    plan: Plan = field(init=False)
    mark: BackwardMark = field(init=False)

    guests: list[dict[str, Any]] = field(default_factory=list)  # the states of the device threads that work for it
    deposits: Deposits | None = None
    first_node: int = 0  # the sequence number of the first node that create_graph=True will make
    has_inserted_mode: bool = False
    passed_from: list[events.Parameter] = field(default_factory=list)  # the copies whose `.grad` it starts from
    node_hooks: list[RemovableHandle] = field(default_factory=list)  # removed when it ends
    # Each write comes with a `readout.Magnitude`, which is 1 if the saved values really differ.
    untracked_writes: list[tuple[events.UntrackedWrite, Any]] = field(default_factory=list)
    measured: events.Measured | None = None  # with measure=True
    recomputed: HooksRegion | None = None  # the latest checkpoint to have run again

    # These are set when it has ended.
    has_failed: bool = False
    grads: list[Tensor | None] = field(default_factory=list)  # after backward(): the `.grad` of each variable
    results: tuple[Tensor | None, ...] = ()  # what grad() returned

    @property
    def event(self) -> events.Backward:
        return self.mark.event

    def running_node(self) -> int | None:
        """Return the number of the node that runs now, such as a checkpoint that has started a backward of its own."""
        if not self.is_read:
            return None
        return self.graph.index.get(running_node())


class Update(NamedTuple):
    """What an optimizer is about to apply. The lists have an entry for each of its parameters that has a gradient."""

    optimizer: Optimizer
    event: events.Step  # it says whether a scaler skips the step, and has the records of the parameters
    tensors: list[Tensor]
    leaves: list[Leaf]
    grads: list[Tensor]
    is_sampled: bool  # values are read around this step


@dataclass(eq=False)
class RunningStep:
    """A call of an optimizer's `step`."""

    optimizer: Optimizer
    stack: Stack
    is_nested: bool = False  # it runs inside another step, and not in that one's closure
    mode_depth: int | None = None  # where the mode was before the step took it off
    is_in_closure: bool = False
    is_announced: bool = False
    is_wrapper: bool = False  # it found no gradient, and may be about to fetch some for a step inside it
    update: Update | None = None  # while the optimizer applies it
    versions: list[int] = field(default_factory=list)  # of the update's tensors before that
    saved_gradients: Versions = field(default_factory=list)
