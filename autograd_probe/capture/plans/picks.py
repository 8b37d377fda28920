"""Finds the losses that are put into a vector and taken out again, as in `fit, size = torch.stack([fit, size])`."""

from __future__ import annotations

import collections
from typing import NamedTuple

from autograd_probe.capture.internals import slices
from autograd_probe.capture.state.graph import Graph, Result


class Pick(NamedTuple):
    """The nodes of a vector, and of the single number that one of its elements was made from."""

    vector: int
    element: int


class Picks:
    """Only a vector whose elements are each taken once counts. Elsewhere, a term would not account for its zeros."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._users: dict[int, list[int]] = collections.defaultdict(list)
        self._by_vector: dict[int, dict[Result, int]] = {}
        self.choices: dict[int, object] = {}  # of the nodes that were asked, as `slices.choices_of` gives them

    def behind(self, number: int, output: int | None) -> Pick | None:
        """Return where a node's result came from, if it is an element of such a vector."""
        graph = self._graph
        if graph.name_of(number) not in ("Select", "Unbind") or not graph.children[number]:
            return None
        vector = graph.children[number][0]
        if vector not in self._by_vector:
            self._by_vector[vector] = self._elements_of(vector)
        if graph.name_of(number) == "Select":
            output = 0
        element = self._by_vector[vector].get((number, output))
        if element is None:
            return None
        return Pick(vector, element)

    def _elements_of(self, vector: int) -> dict[Result, int]:
        graph = self._graph
        edges = graph.edges_of(vector)
        if graph.name_of(vector) != "Stack" or len(graph.children[vector]) != len(edges):
            return {}
        elements = graph.children[vector]
        if not all(op is not None and op.is_scalar for op in map(graph.ops.__getitem__, elements)):
            return {}
        positions = [pair for taker in self._users_of(vector) for pair in self._taken_by(taker, len(elements))]
        if sorted(position for _, position in positions) != list(range(len(elements))):
            return {}
        return {result: elements[position] for result, position in positions}

    def _taken_by(self, taker: int, length: int) -> list[tuple[Result, int]]:
        """Return each use of a node's results, with the position that it has in the vector, or -1 if it has none."""
        graph = self._graph
        node = graph.nodes[taker]
        name = graph.name_of(taker)
        if name == "Select":
            self.choices[taker] = slices.choices_of(node)
            return [((taker, 0), slices.selected_position(node, length))]
        if name != "Unbind":
            return [((taker, 0), -1)]
        outputs = []
        for user in self._users_of(taker):
            self.choices[user] = slices.choices_of(graph.nodes[user])
            outputs += [output for child, output in graph.edges_of(user) if child is node]
        return [((taker, output), output) for output in dict.fromkeys(outputs)]

    def _users_of(self, number: int) -> list[int]:
        if not self._users:
            for user, children in enumerate(self._graph.children):
                for child in dict.fromkeys(children):
                    self._users[child].append(user)
        return self._users[number]
