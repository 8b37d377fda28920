"""Turns the summands of a loss into the tree of terms that the report shows.

The tree follows the user's names. `total = fit + size + decay` is two nested sums in the graph, but the inner one has
no name, so `total` gets three parts. A sum none of whose parts has a name stays one term.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from autograd_probe import events
from autograd_probe.capture.plans.splitting import Summand
from autograd_probe.capture.plans.term_code import contribution_code
from autograd_probe.capture.plans.term_names import (
    SummandNames,
    bears_name,
    holders_in_call,
    name_from_source,
    stack_of,
)
from autograd_probe.capture.state.op import Op
from autograd_probe.source.holders import Holder, HolderKind
from autograd_probe.source.lines import Origin, Stack, shared_depth


@dataclass(eq=False)
class Finest:
    """A term that has no parts, with the summands that it stands for."""

    term: events.Term
    summands: list[Summand] = field(default_factory=list)


class TermTree:
    """Collects the terms of all losses of one call of backward."""

    def __init__(self, call: Stack) -> None:
        self._call = call
        self.finest: list[Finest] = []
        self.summands_of: dict[events.Term, list[Summand]] = {}  # for every term, at any level

    def add_loss(self, root: Summand, position: int | None) -> events.Term:
        """Return the term for a whole loss. If the call runs several, `position` is its place among them."""
        names = SummandNames(root, self._call)
        loss = self._new_term([root], self._holders_of_loss(names.own[root], position))
        taken = {loss.name}
        pending = [loss]
        for term in pending:
            summands = self.summands_of[term]
            groups = _groups_worth_showing(summands, names)
            if not groups:
                self.finest.append(Finest(term, summands))
            for group in groups:
                part = self._new_term(group, names.of_term(group[0]))
                part.name = _claim_name(part, taken)
                part.parent = term
                term.parts.append(part)
                pending.append(part)
        return loss

    def _holders_of_loss(self, own: list[Holder], position: int | None) -> list[Holder]:
        """Return a whole loss's names. What the user calls backward on beats a library's names for it."""
        if own and not own[0].in_library:
            return own
        line = self._call.innermost
        if own and (line is None or line.origin is not Origin.USER):
            return own
        in_call = holders_in_call(self._call, position)
        if own and own[0].is_public and not any(holder.name.isidentifier() for holder in in_call):
            return own  # `loss` says more than `outputs[0]`
        return in_call + own

    def _new_term(self, group: list[Summand], holders: list[Holder]) -> events.Term:
        """Make the term for a group of summands, and describe it by the first of them."""
        summand, call = group[0], self._call
        if holders:
            name = holders[0].name
            bearers = [op for op in summand.chain if bears_name(op, name)]
        else:
            name = name_from_source(summand, call)
            bearers = []
        if bearers:
            stack, named_op = bearers[-1].stack, bearers[0]
            named_at = summand.chain.index(named_op)
        else:
            stack, named_op = stack_of(summand), None
            named_at = 0

        term = events.Term(name, stack)
        term.aliases = list(dict.fromkeys(holder.name for holder in holders[1:]))
        term.zero = all(member.zero for member in group)
        term.spelled = self._spelling(holders, stack)
        term.summand = contribution_code(summand, term.spelled, named_op, call)
        term.by_function = bool(holders) and holders[0].kind is HolderKind.FUNCTION
        term.scaled = any(op.is_loss_scaling for op in summand.chain)
        # A minus above the name belongs to the sum that takes the term, and one below it to the term itself.
        is_negative = summand.negative != _negates(summand.chain[:named_at])
        term.subtracted = summand.parent is not None and is_negative
        summand.flips_parts = _negates(summand.chain[named_at:])
        self.summands_of[term] = group
        return term

    def _spelling(self, holders: list[Holder], stack: Stack | None) -> str:
        """Return an expression for the term that is valid in the frame that calls backward, if there is one."""
        call_depth = len(self._call.levels) - 1
        is_made_in_frame = stack is not None and shared_depth(stack, self._call) >= call_depth
        for holder in holders:
            if holder.spelled and holder.depth == call_depth:
                if is_made_in_frame or holder.kind is HolderKind.ARGUMENT:
                    return holder.spelled
        return ""


def _groups_worth_showing(summands: list[Summand], names: SummandNames) -> list[list[Summand]]:
    """Return the summands of each part of a term, or nothing if the term is better left whole."""
    if len(summands) > 1:
        return []
    groups = _group_parts(summands[0], names)
    firsts = [group[0] for group in groups]
    if len(groups) < 2:
        return []
    shared = [holder for first in firsts for holder in names.shared[first] if not holder.is_internal]
    best_names = [names.own[first][0] for first in firsts if names.own[first]]
    if shared or any(map(_is_cut_off, firsts)) or not all(holder.is_inner for holder in best_names):
        return groups
    # A library's inner variables are worth a column only if different parameters feed them.
    feeding = {first.chain[0].leaf_mask for first in firsts if first.chain}
    return groups if best_names and len(feeding) > 1 else []


def _is_cut_off(summand: Summand) -> bool:
    """Whether it has no history, or only that of a new leaf which was made from a value that had one."""
    leaf = summand.leaf
    return summand.dead is not None or (leaf is not None and not leaf.is_parameter and bool(leaf.cuts))


def _group_parts(whole: Summand, names: SummandNames) -> list[list[Summand]]:
    """Collect a summand's parts, looking through sums without a name, and set the sign of each.

    Summands that one line made, as in a loop over time steps, form one group, unless they had different keys.
    """
    groups: dict[object, list[Summand]] = {}
    pending = whole.parts[::-1]
    while pending:
        part = pending.pop()
        parent = part.parent or whole
        is_flipped = whole.flips_parts if parent is whole else parent.negative != _negates(parent.chain)
        part.negative = part.subtracted != is_flipped
        if names.own[part]:
            groups[part] = [part]
        elif part.parts and not names.as_output(part):
            pending += reversed(part.parts)
        else:
            has_history = part.dead is None
            keys = tuple(holder.name for holder in names.shared_keys(part)[:1])
            groups.setdefault((stack_of(part), keys, has_history), []).append(part)
    return list(groups.values())


def _negates(ops: list[Op]) -> bool:
    """Tell whether the operations together change a value's sign."""
    return sum(op.negates for op in ops) % 2 == 1


def _claim_name(term: events.Term, taken: set[str]) -> str:
    """Add a free name for the term to `taken`, and return it: `fit`, else `fit@12` with its line, else `fit#2`."""
    name = term.name
    if name in taken and term.stack and term.stack.user:
        name = f"{term.name}@{term.stack.user.number}"
    number = 1
    while name in taken:
        number += 1
        name = f"{term.name}#{number}"
    taken.add(name)
    return name
