"""Splits a loss into pieces through sums, means, casts, stacks, slots and weights. `term_names` decides which stay."""

from __future__ import annotations

from dataclasses import dataclass, field

from autograd_probe.capture import internals
from autograd_probe.capture.backward.graph import Graph
from autograd_probe.capture.forward.functions import Role
from autograd_probe.capture.records import Leaf, Op, Trace

MOST_PIECES = 20_000
SMALL_SUBGRAPH = 12  # nodes: the most that a learned weight is made of
ANCESTOR_SEARCH = 2000


@dataclass(eq=False)
class Piece:
    top: int | None  # its node; None if it has no history
    parent: Piece | None = None
    chain: list[Op] = field(default_factory=list)  # the operations that give it, outermost first, as far as it splits
    parts: list[Piece] = field(default_factory=list)
    weights: list[int] = field(default_factory=list)  # the nodes of learned weights
    weighted_above: Piece | None = None  # the nearest ancestor that has any
    zero: bool = False
    dead: Trace | None = None
    subtracted: bool = False
    negative: bool = False  # subtracted from the nearest term above it
    flips_parts: bool = False  # as in `term = -(a + b)`
    in_difference: bool = False
    leaf: Leaf | None = None  # it is a leaf itself, such as a rewrapped number
    starts: list[int] = field(default_factory=list)  # for a vector's slot: the values written to it


class Splitter:
    def __init__(self, graph: Graph, leaves: list[Leaf]) -> None:
        self.graph = graph
        self.leaves = dict(zip(graph.accumulators, leaves, strict=True))
        self.variables = dict(zip(graph.accumulators, graph.variables, strict=True))
        self.pieces: list[Piece] = []  # parents first
        self.cut_short = False

    def split(self, root: int) -> Piece:
        first = len(self.pieces)
        self.pieces.append(Piece(root))
        position = first
        while position < len(self.pieces):
            piece = self.pieces[position]
            position += 1
            if len(self.pieces) > MOST_PIECES:
                self.cut_short = True
                piece.chain += [op] if piece.top is not None and (op := self.graph.ops[piece.top]) else []
            elif piece.dead is None:
                piece.parts = self._descend(piece)
                for part in piece.parts:
                    part.parent = piece
                    part.zero |= piece.zero
                self.pieces += piece.parts
        return self.pieces[first]

    def _descend(self, piece: Piece) -> list[Piece]:
        graph = self.graph
        if len(piece.starts) > 1:
            return [Piece(start) for start in piece.starts]
        number = piece.top
        while number is not None and (op := graph.ops[number]) is not None and op.stack is not None:
            if op.slot is not None and graph.name_of(number) == "CopySlices":
                slots = self._slots(number)
                if len(slots) > 1:
                    return slots
                break
            piece.chain.append(op)
            role, operands = op.kind.role, graph.operands(number)
            if role is Role.SCALE:
                piece.zero |= op.zero
                operands = self._without_weight(piece, op, operands)
            elif role in (Role.SUM, Role.JOIN) and len(operands) + len(op.dead) > 1:
                if op.scalar or self._are_terms(piece, op, operands):
                    dead = [Piece(None, dead=trace, subtracted=subtracted) for trace, subtracted in op.dead]
                    live = [Piece(operand) for operand in operands]
                    if op.kind.stem in ("sub", "subtract") and not any(part.subtracted for part in dead):
                        live[-1].subtracted = True
                    for part in dead:
                        part.in_difference = "sub" in op.kind.stem
                    return [*live, *dead]
                break
            elif role not in (Role.SUM, Role.JOIN, Role.KEEP):
                break
            number = operands[0] if len(operands) == 1 and graph.name_of(number) != "CopySlices" else None
        piece.leaf = None if number is None else self.leaves.get(number)
        return []

    def _without_weight(self, piece: Piece, op: Op, operands: list[int]) -> list[int]:
        if len(operands) == 2:
            learned = [self.is_weight(operand) for operand in operands]
            if learned == [False, True] or (learned == [True, False] and op.kind.stem.startswith("mul")):
                piece.weights.append(operands[learned.index(True)])
                return [operands[learned.index(False)]]
        return operands

    def is_weight(self, start: int) -> bool:
        """Whether the node is a small function of nothing but scalar or vector parameters."""
        found = [start]
        for number in found:
            variable = self.variables.get(number)
            op = self.graph.ops[number]
            if len(found) > SMALL_SUBGRAPH or (variable is not None and variable.dim() > 1):
                return False
            if op is not None and op.kind.is_criterion:
                return False
            found += self.graph.children[number]
        return True

    def _are_terms(self, piece: Piece, op: Op, operands: list[int]) -> bool:
        """Sums of more than one number are also how a model mixes activations."""
        sources = [self._source(operand) for operand in operands]
        if all(source is not None and source.scalar for source in sources):
            return bool(sources) and (op.kind.role is Role.JOIN or not op.dead)
        if any(source is None or source.leaves for source in sources):
            return False
        reduced = all(source and _is_reduction(source) for source in sources)
        if op.dead and not (reduced and op.kind.stem == "add"):  # a difference to a target
            return False
        if op.module is not None and not reduced and not _ends_in_same_module(piece, op):
            return False
        return op.kind.role is Role.JOIN or len(operands) < 2 or not self._related(*operands[:2])

    def _source(self, number: int) -> Op | None:
        """The operation that made the operand, behind any constant weights and casts."""
        while (op := self.graph.ops[number]) is not None and not op.leaves and not _is_reduction(op):
            operands = self.graph.operands(number)
            if op.kind.role not in (Role.SCALE, Role.KEEP) or len(operands) != 1:
                break
            number = operands[0]
        return op

    def _related(self, one: int, other: int) -> bool:
        """Whether the earlier is an ingredient of the later, as in a residual connection."""
        numbered = sorted((internals.sequence_number(self.graph.nodes[n]), n) for n in (one, other))
        (lowest, earlier), (_, later) = numbered
        found, seen = [later], {later}
        for number in found:
            if number == earlier:
                return True
            if len(found) < ANCESTOR_SEARCH and internals.sequence_number(self.graph.nodes[number]) > lowest:
                fresh = [child for child in self.graph.children[number] if child not in seen]
                seen.update(fresh)
                found += fresh
        return False

    def _slots(self, top: int) -> list[Piece]:
        """Read a vector's writes from the last to the first."""
        graph = self.graph
        slots: dict[int, Piece] = {}
        closed: set[int] = set()
        others: list[Piece] = []
        number: int | None = top
        while number is not None:
            op = graph.ops[number]
            if op is None or op.slot is None or graph.name_of(number) != "CopySlices":
                others.append(Piece(number))  # what the vector was before
                break
            before, *values = (child and graph.index[child] for child, _ in graph.nodes[number].next_functions)
            if op.slot not in closed:
                piece = slots.setdefault(op.slot, Piece(None))
                piece.chain.append(op)
                if op.kind.role is Role.SCALE:
                    piece.zero |= op.zero
                    piece.weights += [value for value in values if value is not None]
                elif not op.to_itself:
                    piece.starts += [self._behind(value, op) for value in values if value is not None]
                    others += [Piece(None, dead=trace) for trace, _ in op.dead]
                    closed.update([op.slot] if op.kind.role is Role.ASSIGN else [])
            number = before
        for piece in slots.values():
            piece.top = piece.starts[0] if piece.starts else None
        return [*(slots[at] for at in sorted(slots) if slots[at].starts), *others]

    def _behind(self, number: int, op: Op) -> int:
        while self.graph.ops[number] is op and len(self.graph.children[number]) == 1:
            number = self.graph.children[number][0]
        return number


def _ends_in_same_module(piece: Piece | None, op: Op) -> bool:
    """A module that goes on to reduce the sum to one number computes a loss, not a feature."""
    while piece is not None and not any(above.scalar for above in piece.chain):
        piece = piece.parent
    return piece is not None and [above for above in piece.chain if above.scalar][-1].module is op.module


def _is_reduction(op: Op) -> bool:
    return op.kind.is_criterion or op.kind.stem in ("sum", "mean", "nansum", "norm")
