"""A graph that Dynamo traced, as a flat list of steps.

A value is given by its number: the graph's arguments come first, and then each step makes one. So an operation with
several results is several steps, and a write in place makes a new value of its target.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, field
from typing import Any

from autograd_probe.capture.internals.functions import Kind
from autograd_probe.source.traced_calls import TracedFrame


@dataclass(eq=False)
class Step:
    """One result of one operation."""

    kind: Kind
    operands: tuple[int, ...]  # the values among its arguments, in their order
    has_history: bool
    frames: tuple[TracedFrame, ...] = ()  # the outermost first; Dynamo leaves out those of torch.nn
    modules: tuple[tuple[str, type], ...] = ()  # the path and class of each that is running, the outermost first
    numbers: tuple[float, ...] = ()  # its constant arguments
    is_discrete: bool = False  # its type can't have a history
    is_scalar: bool = False
    shape: tuple[int | None, ...] = ()  # as it was traced; None for a size that depends on values
    is_view: bool = False  # it only gives its operand's memory another form
    is_view_of_vector: bool = False
    is_write: bool = False
    writes_through_view: bool = False
    slot: int | None = None  # the element of a vector that it wrote to
    assigns_to_itself: bool = False  # as the assignment does that ends `v[0] *= 2`
    derivative: str = ""  # the name of its result's node, unless a later write has replaced that
    sequence_number: int | None = None  # of that node
    is_without_grad: bool = False  # grad mode was off
    is_opaque: bool = False  # it has a backward of its own, which may pass nothing to an operand
    node_name: str = ""  # for a slice or a join, what its node would be called
    node_attributes: dict[str, Any] = field(default_factory=dict)  # and what that would say of the positions
    saves: frozenset[int] = frozenset()  # the memory that its backward needs, as in `Trace.memory`


@dataclass(eq=False)
class Trace:
    """What a compiled graph computes."""

    arguments: list[Step]  # these only describe the tensors
    steps: list[Step] = field(default_factory=list)
    memory: list[int | None] = field(default_factory=list)  # for each value; equal for those that share a storage
    outputs: list[int | None] = field(default_factory=list)  # None for what is no tensor
    bases: list[int | None] = field(default_factory=list)  # for each output, the value of which it is a view, or itself
    final: list[int | None] = field(default_factory=list)  # for each argument, its value at the end

    @functools.cached_property
    def values(self) -> list[Step]:
        return self.arguments + self.steps

    @functools.cached_property
    def written(self) -> dict[int, int]:
        """For each argument whose memory the graph writes to, the value of the first such write."""
        first_writes = {self.memory[at]: at for at, step in reversed(list(enumerate(self.values))) if step.is_write}
        memories = enumerate(self.memory[: len(self.arguments)])
        return {position: first_writes[memory] for position, memory in memories if memory and memory in first_writes}
