"""The record of a plan. `plans/` makes it, and backwards over graphs of the same form share it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from autograd_probe import events
from autograd_probe.capture.state.masks import indices
from autograd_probe.source.lines import Stack

Arrivals = dict[events.Share, list[events.Parameter]]  # the parameters that got gradient, by the share that it came in


class Entry(NamedTuple):
    """The terms that enter a node at one of its results, as masks."""

    passing: int  # all that the graph leads there
    followed: int  # those of them that surely get there
    reason: str  # why the others may not


class Addend(NamedTuple):
    """The edge at which a summand enters its sum."""

    term: events.Term | None  # the one that it is, or is one of the summands of
    node: int | None  # of the sum; None if the summand has no history
    position: int  # among the node's children
    is_at_top: bool  # that node also gives the value of the summand above, with no weight in between
    parent: int | None  # the place of that one's entry; None for the loss itself


@dataclass(eq=False)
class Addends:
    """How one loss is added up."""

    loss: events.Term
    entries: list[Addend] = field(default_factory=list)  # parents first
    scaling: int | None = None  # the node at which a GradScaler multiplied it


@dataclass(eq=False)
class Plan:
    """The terms of a graph's loss, and what each of them reaches.

    It holds the numbers that `Graph` gives to nodes, and neither nodes nor operations, so it keeps no graph alive.
    """

    flow: events.Flow
    finest: list[events.Term]  # the terms that have no parts; a term's place here is its bit
    masks: list[int]  # for each node, the terms whose gradient passes it
    executed: list[int]  # the nodes that the call runs, without the AccumulateGrad nodes
    groups: list[list[events.Share]]  # for each of the graph's variables, the shares in which gradient arrives
    values: dict[events.Term, list[int]] = field(default_factory=dict)  # the nodes that give each term's value
    # The same for results of compiled graphs, each as its node and its position
    compiled_values: dict[events.Term, list[tuple[int, int]]] = field(default_factory=dict)
    has_compiled: bool = False  # its graph has a compiled one among its nodes
    addends: list[Addends] = field(default_factory=list)  # for each root
    seeds: list[list[int]] = field(default_factory=list)  # for each finest term, the nodes at which it begins
    first_use: dict[object, Stack | None] = field(default_factory=dict)  # where each line's result went first
    gates: dict[int, dict[int, int]] = field(default_factory=dict)  # for each node of a sum: the terms behind a child
    arrivals: Arrivals | None = None  # those of a backward that finds no `.grad` and fills them all
    signature: tuple[object, ...] = ()  # the form of graph that it was made for
    choices: dict[int, object] = field(default_factory=dict)  # what it assumes of single nodes besides; see `picks`

    # By the number of a custom Function's node; `plans/opaque.py` explains these
    entries: dict[int, dict[int, Entry]] = field(default_factory=dict)
    lost_below: dict[int, tuple[int, str]] = field(default_factory=dict)
    transparent: set[int] = field(default_factory=set)  # checkpoints whose results each depend on all their inputs
    is_outdated: bool = False  # it lost terms at a node that has since proved to be transparent

    def terms_in(self, mask: int) -> list[events.Term]:
        return [self.finest[index] for index in indices(mask)]
