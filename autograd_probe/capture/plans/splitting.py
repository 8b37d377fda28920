"""Splits a loss into a tree of summands, by walking down its graph for as long as it only adds and weighs.

In `total = 0.5 * (fit + size)`, the summand `total` has the parts `fit` and `size`. The walk passes sums, means, casts,
stacks, weights, writes to the slots of a vector (`losses[0] = fit`), such a vector's dot product with weights, and
elements that are taken out of it. It splits as far as it can, and `term_tree` then decides which summands are shown.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from autograd_probe.capture.internals import derivatives, functions
from autograd_probe.capture.internals.functions import Role
from autograd_probe.capture.internals.nodes import sequence_number
from autograd_probe.capture.plans.picks import Picks
from autograd_probe.capture.state.graph import Graph, Result
from autograd_probe.capture.state.op import Op
from autograd_probe.capture.state.provenance import (
    Detached,
    Leaf,
)

MOST_SUMMANDS = 20_000
MOST_WEIGHT_NODES = 12  # the largest subgraph that can count as a learned weight
MOST_VECTOR_STEPS = 12  # the operations between a stack of losses and its dot product with weights
MOST_ANCESTORS = 2000  # the nodes that are searched for a residual connection

_DIFFERENCES = ("sub", "subtract", "rsub")


@dataclass(eq=False)
class Summand:
    """A value that is added into a loss, or the loss itself.

    Its `chain` holds the operations from its result down to the one at which it splits or ends. For
    `0.5 * (fit + size)` these are the product and then the sum.
    """

    top: int | None  # the node of its result; None if it has no history
    output: int | None = None  # which of that node's results it is, if that is known
    parent: Summand | None = None
    chain: list[Op] = field(default_factory=list)
    parts: list[Summand] = field(default_factory=list)
    weights: list[int] = field(default_factory=list)  # the nodes of the learned weights that multiply it
    weighted_above: Summand | None = None  # the nearest ancestor that has learned weights
    zero: bool = False  # it or an ancestor is multiplied by a constant zero
    dead: Detached | None = None  # where it came from, if it lost its history, as `fit.item()` does
    subtracted: bool = False  # from its parent
    negative: bool = False  # it counts negatively in the nearest term above it
    flips_parts: bool = False  # as in `term = -(a + b)`
    in_difference: bool = False  # it has no history, and is either operand of a subtraction
    leaf: Leaf | None = None  # the leaf at which its chain ends, such as a rewrapped number
    starts: list[int] = field(default_factory=list)  # for a vector's element, the nodes of the values put there

    def value_nodes(self) -> list[int]:
        """Return the nodes at which gradient enters the summand's own value, without its weights."""
        if self.top is None:
            return []
        return self.starts or [self.top]

    def weight_nodes(self) -> list[int]:
        """Return the nodes of all learned weights that multiply the summand or a sum that contains it."""
        nodes: list[int] = []
        weighted: Summand | None = self
        while weighted is not None:
            nodes += weighted.weights
            weighted = weighted.weighted_above
        return nodes


class Splitter:
    """Splits the roots of one graph into summands."""

    def __init__(self, graph: Graph, leaves: list[Leaf]) -> None:
        self._graph = graph
        self._leaves = dict(zip(graph.accumulators, leaves, strict=True))
        self._variables = dict(zip(graph.accumulators, graph.variables, strict=True))
        self.picks = Picks(graph)
        self.summands: list[Summand] = []  # of all roots so far, each parent before its parts
        self.cut_short = False  # some were left whole because of MOST_SUMMANDS

    def split(self, root: int) -> Summand:
        """Return the summand that stands for a whole root, with its parts filled in."""
        first = len(self.summands)
        self.summands.append(Summand(root))
        position = first
        while position < len(self.summands):
            summand = self.summands[position]
            position += 1
            if len(self.summands) > MOST_SUMMANDS:
                self._leave_whole(summand)
            elif summand.dead is None:
                summand.parts = self._descend(summand)
                for part in summand.parts:
                    part.parent = summand
                    part.zero |= summand.zero
                self.summands += summand.parts
        self._absorb_regularizers(self.summands[first:])
        return self.summands[first]

    def _leave_whole(self, summand: Summand) -> None:
        """Give up on splitting the summand, but keep the operation by which it can be named."""
        self.cut_short = True
        if summand.top is not None:
            op = self._graph.ops[summand.top]
            if op is not None:
                summand.chain.append(op)

    def _descend(self, summand: Summand) -> list[Summand]:
        """Fill the summand's chain down to the first sum of several values, and return these as its parts."""
        graph = self._graph
        if len(summand.starts) > 1:
            return [Summand(start) for start in summand.starts]
        number, output = summand.top, summand.output
        while number is not None:
            op = graph.ops[number]
            if op is None or op.stack is None:
                break
            pick = self.picks.behind(number, output)
            if pick is not None:
                summand.chain += graph.ops_of([number, pick.vector])
                summand.starts = [pick.element]
                number, output = pick.element, None
                continue
            writes_to_view = graph.name_of(number) == derivatives.WRITE_TO_VIEW
            if writes_to_view and op.arithmetic.slot is not None:
                slots = self._slots(number)
                if len(slots) > 1:
                    return slots
                break
            summand.chain.append(op)
            role = op.role
            operands = graph.operands(number)
            if role is Role.SCALE:
                summand.zero |= op.arithmetic.times_zero
                operands = self._without_weight(summand, op, operands)
            elif is_dot_product(op):
                vectors = [operand for operand in operands if self._is_loss_vector(operand)]
                weights = [operand for operand in operands if operand not in vectors]
                if len(vectors) != 1 or not all(map(self._is_weight, weights)):
                    return []
                summand.weights += weights
                operands = vectors
            elif role in (Role.SUM, Role.JOIN) and len(operands) + len(op.arithmetic.detached_summands) > 1:
                if op.is_scalar or self._adds_losses(summand, op, operands):
                    return _parts_of_sum(op, graph.results_taken(number))
                break
            elif role not in (Role.SUM, Role.JOIN, Role.KEEP) and not self._indexes_number(op, operands):
                break
            if len(operands) != 1 or writes_to_view:
                return []
            number, output = next(result for result in graph.results_taken(number) if result[0] == operands[0])
        if number is not None:
            summand.leaf = self._leaves.get(number)
        return []

    def _without_weight(self, summand: Summand, op: Op, operands: list[int]) -> list[int]:
        """If just one operand of a product or quotient is a learned weight, note it and return only the other."""
        if len(operands) != 2:
            return operands
        left, right = operands
        left_is_weight, right_is_weight = self._is_weight(left), self._is_weight(right)
        if right_is_weight and not left_is_weight:
            summand.weights.append(right)
            return [left]
        # `weight / loss` is no multiple of the loss.
        if left_is_weight and not right_is_weight and op.kind.stem in ("mul", "multiply"):
            summand.weights.append(left)
            return [right]
        return operands

    def _is_weight(self, start: int) -> bool:
        """Tell whether the node is a small function of nothing but scalar or vector parameters, such as `exp(-s)`."""
        found = [start]
        for number in found:
            variable = self._variables.get(number)
            op = self._graph.ops[number]
            if len(found) > MOST_WEIGHT_NODES or (variable is not None and variable.dim() > 1):
                return False
            if op is not None and op.kind.is_criterion:
                return False
            found += self._graph.children[number]
        return True

    def _absorb_regularizers(self, summands: list[Summand]) -> None:
        """Count the last `s` of `exp(-s) * loss + s` as a weight, and link each part to the weights above it."""
        graph = self._graph
        in_weights: set[int] = set()
        for summand in summands:
            for weight in summand.weights:
                in_weights.update(graph.below(weight))
        if not in_weights:
            return
        for summand in summands:
            for part in list(summand.parts):
                if part.top is None or len(summand.parts) < 2 or not self._is_weight(part.top):
                    continue
                accumulators = [number for number in graph.below(part.top) if not graph.children[number]]
                if in_weights.issuperset(accumulators):
                    summand.parts.remove(part)
                    summand.weights.append(part.top)
            for part in summand.parts:
                part.weighted_above = summand if summand.weights else summand.weighted_above

    def _adds_losses(self, summand: Summand, op: Op, operands: list[int]) -> bool:
        """Tell whether a sum whose result has several elements adds up losses.

        It may be `(reconstruction + kl).mean()`, but a model also mixes its activations by adding them.
        """
        sources = [self._source(operand) for operand in operands]
        is_join = op.role is Role.JOIN
        if all(source is not None and source.is_scalar for source in sources):
            return bool(sources) and (is_join or not op.arithmetic.detached_summands)
        # A leaf, or the output of a layer, is no loss yet.
        if any(source is None or source.leaves for source in sources):
            return False
        all_reduced = all(source and _is_reduction(source) for source in sources)
        if op.arithmetic.detached_summands and not (all_reduced and op.kind.stem == "add"):
            if not _is_averaged_difference(summand, op):
                return False
        if op.module is not None and not all_reduced and not _ends_in_same_module(summand, op):
            return False
        return is_join or len(operands) < 2 or not self._is_residual(operands[0], operands[1])

    def _indexes_number(self, op: Op, operands: list[int]) -> bool:
        """Tell whether the operation only reshapes a single number, as `fit[None]` does."""
        if op.kind.stem != "getitem" or not op.is_scalar:
            return False
        return any(operand.is_scalar for operand in self._graph.ops_of(operands))

    def _is_loss_vector(self, number: int) -> bool:
        """Tell whether the node's value is losses put side by side, and since then only added up, weighted or cast."""
        graph = self._graph
        for _ in range(MOST_VECTOR_STEPS):
            op, operands = graph.ops[number], graph.operands(number)
            if op is None or not operands:
                return False
            if op.arithmetic.slot is not None or (op.role is Role.JOIN and self._joins_losses(op, operands)):
                return True
            if op.role not in (Role.SUM, Role.JOIN, Role.SCALE, Role.KEEP):
                return False
            number = operands[-1]
        return False

    def _joins_losses(self, op: Op, operands: list[int]) -> bool:
        """Tell whether the operands are single numbers, or stacked losses with one number for each sample."""
        if all(element is not None and element.is_scalar for element in map(self._graph.ops.__getitem__, operands)):
            return True
        sources = map(self._source, operands)
        return op.kind.stem == "stack" and all(source is not None and _is_reduction(source) for source in sources)

    def _source(self, number: int) -> Op | None:
        """Return the operation that made a value, looking through constant weights and casts."""
        while True:
            op = self._graph.ops[number]
            if op is None or op.leaves or _is_reduction(op):
                return op
            operands = self._graph.operands(number)
            if op.role not in (Role.SCALE, Role.KEEP) or len(operands) != 1:
                return op
            number = operands[0]

    def _is_residual(self, one: int, other: int) -> bool:
        """Tell whether the earlier of two nodes is an ingredient of the later, as in `x + block(x)`."""
        graph = self._graph
        by_age = sorted((sequence_number(graph.nodes[number]), number) for number in (one, other))
        (oldest, earlier), (_, later) = by_age
        found, seen = [later], {later}
        for number in found:
            if number == earlier:
                return True
            # A node that is older than the earlier one can't have been computed from it.
            if len(found) < MOST_ANCESTORS and sequence_number(graph.nodes[number]) > oldest:
                fresh = [child for child in graph.children[number] if child not in seen]
                seen.update(fresh)
                found += fresh
        return False

    def _slots(self, top: int) -> list[Summand]:
        """Split a vector that was filled by `losses[i] = ...` or `losses[i] += ...` into a summand for each slot.

        Each write is a node on top of the one before, so the writes are read from the last to the first.
        """
        graph = self._graph
        slots: dict[int, Summand] = {}
        assigned: set[int] = set()  # an assignment overwrites all earlier writes to its slot
        others: list[Summand] = []
        number: int | None = top
        while number is not None:
            op = graph.ops[number]
            if op is None or op.arithmetic.slot is None or graph.name_of(number) != derivatives.WRITE_TO_VIEW:
                others.append(Summand(number))  # what the vector was before the first write
                break
            number, *operands = (child and graph.index[child] for child, _ in graph.edges_of(number))
            if op.arithmetic.slot in assigned:
                continue
            values = [operand for operand in operands if operand is not None]
            summand = slots.setdefault(op.arithmetic.slot, Summand(None))
            summand.chain.append(op)
            if op.role is Role.SCALE:
                summand.zero |= op.arithmetic.times_zero
                summand.weights += values
            elif not op.arithmetic.assigns_to_itself:
                summand.starts += [self._behind(value, op) for value in values]
                others += [Summand(None, dead=provenance) for provenance, _ in op.arithmetic.detached_summands]
                if op.role is Role.ASSIGN:
                    assigned.add(op.arithmetic.slot)
        filled = [slots[slot] for slot in sorted(slots) if slots[slot].starts]
        for summand in filled:
            summand.top = summand.starts[0]
        return [*filled, *others]

    def _behind(self, number: int, op: Op) -> int:
        """Skip the nodes that an operation put on its own operand, such as the broadcast in an assignment."""
        while self._graph.ops[number] is op and len(self._graph.children[number]) == 1:
            number = self._graph.children[number][0]
        return number


def _parts_of_sum(op: Op, operands: list[Result]) -> list[Summand]:
    """Make a summand of each operand of a sum or a stack. Those without history come last."""
    live = [Summand(number, output) for number, output in operands]
    dead = [
        Summand(None, dead=provenance, subtracted=subtracted, in_difference=op.kind.stem in _DIFFERENCES)
        for provenance, subtracted in op.arithmetic.detached_summands
    ]
    if op.kind.stem in ("sub", "subtract") and not any(part.subtracted for part in dead):
        live[-1].subtracted = True
    return [*live, *dead]


def _is_averaged_difference(summand: Summand, op: Op) -> bool:
    """Tell whether a value without history stands unweighted in a difference that is only averaged or summed.

    In `(entropy - value).mean()` it has no effect on any gradient. A difference to a target is squared, or weighted
    for each sample, before it is averaged.
    """
    if op.kind.stem not in _DIFFERENCES or any(value.is_weighted for value, _ in op.arithmetic.detached_summands):
        return False
    for above in reversed(summand.chain):
        if above.role is Role.SCALE:
            return False
        if above.is_scalar:
            return True
    return False


def _ends_in_same_module(summand: Summand | None, op: Op) -> bool:
    """Tell whether the module that ran `op` also reduces it to one number, and so computes a loss, not a feature."""
    while summand is not None:
        for above in reversed(summand.chain):
            if above.is_scalar:
                return above.module is op.module
        summand = summand.parent
    return False


def is_dot_product(op: Op) -> bool:
    return op.kind.torch_name in functions.DOT_PRODUCTS


def _is_reduction(op: Op) -> bool:
    return op.kind.is_criterion or op.kind.stem in ("sum", "mean", "nansum", "norm")
