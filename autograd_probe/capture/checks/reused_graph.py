"""Describes how the graph of a failed backward hangs on one through which an earlier backward ran."""

from __future__ import annotations

import collections
from collections.abc import Callable, Container, Iterable

from torch import Tensor

from autograd_probe import events
from autograd_probe.capture.internals import nodes
from autograd_probe.capture.naming import frames, variables
from autograd_probe.capture.naming.holdings import holdings_of
from autograd_probe.capture.state.makers import first_user
from autograd_probe.capture.state.op import OP, BackwardMark, Op
from autograd_probe.capture.state.running import RunningBackward
from autograd_probe.source.lines import Origin
from autograd_probe.source.structures import Holding

CompiledResults = dict[object, set[int]]  # by the line of a compiled graph, the positions of some of its results


class ReusedGraph:
    """Nodes are given by their numbers in the `Graph`. An old node is one that an earlier backward has run.

    With `freed`, only backwards that freed the graph count as earlier ones, and otherwise only those that retained it.
    """

    def __init__(self, backward: RunningBackward, freed: bool) -> None:
        self.backward = backward
        self.graph = backward.graph
        self.freed = freed

    def earlier_mark(self, number: int) -> BackwardMark | None:
        op = self.graph.ops[number]
        if op is None:
            return None
        mark = op.backwards.freed if self.freed else op.backwards.retained
        return None if mark is self.backward.mark else mark

    def describe(self, path: list[int]) -> events.Reuse | None:
        """Describe where a path from the loss first enters the old graph.

        The tensor there is the one that was carried over, such as a hidden state that was not detached.
        """
        for above, number in zip([None, *path], path, strict=False):
            maker = self.graph.ops[number]
            mark = self.earlier_mark(number)
            if maker is not None and mark is not None:
                return self._described(number, maker, self._link(above, number), mark)
        return None

    def _link(self, above: int | None, number: int) -> events.Operation | None:
        """Describe the operation of the node above, which takes a result of that one."""
        op = None if above is None else self.graph.ops[above]
        if above is None or op is None:
            return None
        if op.is_compiled:
            return first_user(self.graph.nodes[above], self.graph.nodes[number]).described()
        return op.described()

    def _described(self, number: int, maker: Op, link: events.Operation | None, mark: BackwardMark) -> events.Reuse:
        graph, plan = self.graph, self.backward.plan
        old = {each for each in plan.executed if self.earlier_mark(each)}
        new = [each for each in plan.executed if each not in old]
        crossings = self._crossings(new, old)
        results = self._compiled_results(new, old)
        shared = {id(made) for _, made in crossings} | {id(maker)}

        # These terms and parameters are what would be left of the backward if the old graph were detached.
        leaves = set(graph.accumulators)
        with_leaves = [each for each in new if not leaves.isdisjoint(graph.children[each])]
        own_terms = 0
        for each in with_leaves:
            own_terms |= plan.masks[each]

        return events.Reuse(
            earlier=mark.event,
            link=link,
            maker=maker.described(),
            first_use=mark.first_use.get((maker.stack, maker.module)),
            names=_names_of_result(maker, results),
            recurs=any(op is not maker and _line_of(op) == _line_of(maker) for op in graph.ops_of(new)),
            below=self._parameters(graph.below(number)),
            uses=list(dict.fromkeys(user.stack for user, _ in crossings if user.stack)),
            holdings=_holdings_of_results(lambda op: id(op) in shared, results),
            carriers=self._carriers(mark.event.serial),
            own_parameters=self._parameters(child for each in with_leaves for child in graph.children[each]),
            dependent_terms=plan.terms_in(plan.masks[number] & ~own_terms),
            earlier_parameters=self._in_earlier_graph_only(mark),
        )

    def _crossings(self, new: Iterable[int], old: Container[int]) -> list[tuple[Op, Op]]:
        """Return each operation that takes a result of an old one, with that old one."""
        ops = self.graph.ops
        pairs = [(ops[each], ops[child]) for each in new for child in self.graph.children[each] if child in old]
        return [(user, made) for user, made in pairs if user and made and user is not made]

    def _compiled_results(self, new: Iterable[int], old: Container[int]) -> CompiledResults:
        """A compiled graph has many results, and only some of them need be those that new nodes take."""
        graph = self.graph
        results: CompiledResults = collections.defaultdict(set)
        for each in new:
            for node, result in graph.edges_of(each):
                op = graph.ops[graph.index[node]] if graph.index.get(node) in old else None
                if op is not None and op.is_compiled:
                    results[_line_of(op)].add(result)
        return results

    def _carriers(self, since: int) -> list[Holding]:
        """Return what will hand a history to the next iteration, in the way that this one got it from the last.

        That is whatever holds a new result of a line whose result from before the earlier backward was used after it.
        """
        executed = self.backward.plan.executed
        before = {each for each in executed if self.graph.serial_of(each) < since}
        since_then = [each for each in executed if each not in before]
        crossings = self._crossings(since_then, before)
        results = self._compiled_results(since_then, before)
        lines = {_line_of(made) for _, made in crossings if made.stack}
        return _holdings_of_results(lambda op: op.serial > since and _line_of(op) in lines, results)

    def _in_earlier_graph_only(self, mark: BackwardMark) -> list[events.Parameter]:
        """Return the parameters of the layers that the earlier graph calls from a line which this graph lacks."""
        here = set(map(_line_of, self.graph.distinct_ops))
        modules = [line[1] for line in mark.first_use if isinstance(line, tuple) and line not in here]
        return [parameter for module in dict.fromkeys(modules) if module for parameter in module.parameters]

    def _parameters(self, numbers: Iterable[int]) -> list[events.Parameter]:
        wanted = set(numbers)
        leaves = zip(self.graph.accumulators, self.backward.leaves, strict=True)
        return [leaf.record for accumulator, leaf in leaves if accumulator in wanted and leaf.record]


def _line_of(op: Op) -> object:
    """This is the same for an operation in each iteration."""
    return op.stack, op.module


def _holdings_of_results(is_sought: Callable[[Op], bool], results: CompiledResults) -> list[Holding]:
    def is_result(tensor: Tensor) -> bool:
        op = _maker_of(tensor, results)
        return op is not None and is_sought(op)

    return holdings_of(is_result)


def _names_of_result(op: Op, results: CompiledResults) -> list[str]:
    """Return the names under which the user's code still holds a result of the operation, local variables first."""
    names = []
    for frame in frames.running((Origin.USER,)):
        names += [name for name, value in frames.variables_of(frame).items() if _maker_of(value, results) is op]
    names += [variable.name for variable in variables.search(Origin.USER) if _maker_of(variable.value, results) is op]
    return list(dict.fromkeys(names))


def _maker_of(value: object, results: CompiledResults) -> Op | None:
    # The type is tested first, since isinstance() may run the code of an object that is no tensor.
    if not issubclass(type(value), Tensor) or not isinstance(value, Tensor) or not value.requires_grad:
        return None
    node = nodes.safe_grad_fn_of(value)
    if node is None:
        return None
    op: Op | None = node.metadata.get(OP)
    if op is not None and _line_of(op) in results and value.output_nr not in results[_line_of(op)]:
        return None
    return op
